import bz2
import csv
import gzip
import io
import json
import lzma
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import CHILD_ENV, generate_sentences, read_stored_ids, run_cli_json
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, pre_tokenizers

from rampbert import BERTDataset, UserError, load_tokenizer
from rampbert.config import DataConfig
from rampbert.data.corpus import open_corpus
from rampbert.data.preprocessing import documents as documents_module
from rampbert.data.preprocessing.builtin_corpus import extract_prose
from rampbert.data.preprocessing.prepare import prepare_directory
from rampbert.data.preprocessing.sources import Source
from rampbert.data.preprocessing.tokenizer_training import train_tokenizer

DOCUMENTS = ["The old fox, É.", "a whale\u2029in the ocean", "bee"]
LINES = "\n".join(DOCUMENTS).encode()
RECORDS = "\n".join(json.dumps({"text": text}, ensure_ascii=False) for text in DOCUMENTS).encode()


def create_delimited_file(separator, quoting=csv.QUOTE_MINIMAL):
    output = io.StringIO()
    csv.writer(output, delimiter=separator, quoting=quoting, lineterminator="\n").writerows(
        [("id", "Text"), *enumerate(DOCUMENTS)]
    )
    return output.getvalue().encode()


def create_columnar_file(writer):
    output, data = io.BytesIO(), pa.table({"id": [1, 2, 3], "text": DOCUMENTS})
    with writer(output, data.schema) as file:
        file.write_table(data)
    return output.getvalue()


@pytest.fixture
def prepare_ids(prepared_directory):
    """A function that writes one source file, prepares it, and returns the training split's token ids."""

    def write_and_prepare(name, content, **options):
        Path(name).write_bytes(content)
        defaults = {"sources": [name], "tokenizer": prepared_directory, "split": [1, 0, 0], "max_unknown_fraction": 1}
        prepare_directory(DataConfig(**defaults | options), Path("out"))
        return read_stored_ids("out")

    return write_and_prepare


def encode_documents(tokenizer, documents):
    return [i for text in documents for i in [*tokenizer.encode(text, add_special_tokens=False).ids, 3]]


def add_bom_and_crlf(content):
    return b"\xef\xbb\xbf\r\n" + content.replace(b"\n", b"\r\n \r\n\r\n") + b"\r\n\r\n"


@pytest.mark.parametrize(
    "name, content",
    [
        ("a.txt", LINES),
        ("a.TXT", add_bom_and_crlf(LINES)),
        ("no_extension", LINES),
        ("a.txt.gz", gzip.compress(LINES, mtime=0)),
        ("a.jsonl", RECORDS),
        ("a.jsonl", add_bom_and_crlf(RECORDS)),
        ("a.jsonl", RECORDS.replace(b'"text"', b'"Text"')),
        ("a.JSON.GZ", gzip.compress(RECORDS, mtime=0)),
        ("a.txt.bz2", bz2.compress(LINES)),
        ("a.jsonl.XZ", lzma.compress(RECORDS)),
        ("a.jsonl.zst", b"".join(pa.compress(frame, "zstd", asbytes=True) for frame in (RECORDS[:9], RECORDS[9:]))),
        ("a.csv", add_bom_and_crlf(create_delimited_file(","))),
        ("a.CSV", create_delimited_file(";") + b";\n"),
        ("a.csv.gz", gzip.compress(create_delimited_file(",", csv.QUOTE_ALL), mtime=0)),
        ("a.tsv", create_delimited_file("\t")),
        ("a.tsv", create_delimited_file("\t", csv.QUOTE_ALL)),
        ("a.parquet", create_columnar_file(pq.ParquetWriter)),
        ("a.arrow", create_columnar_file(pa.ipc.new_stream)),
        ("a.Arrow", create_columnar_file(pa.ipc.new_file)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_all_source_formats_give_the_same_ids(prepare_ids, tokenizer, name, content):
    assert prepare_ids(name, content) == encode_documents(tokenizer, DOCUMENTS)


@pytest.mark.parametrize("unit, documents", [("paragraph", ["old\nfox", "bee"]), ("file", ["old fox bee"])])
def test_document_unit_sets_document_boundaries(prepare_ids, tokenizer, unit, documents):
    assert prepare_ids("a.txt", b"\nold\r\nfox\n \n\nbee", documents=unit) == encode_documents(tokenizer, documents)


def test_records_without_text_are_counted(prepare_ids, tokenizer):
    assert prepare_ids("a.jsonl", b'{"text": null}\n{"text": "bee"}\n{"text": " "}') == encode_documents(
        tokenizer, ["bee"]
    )
    assert json.loads(Path("out/manifest.json").read_text())["skipped_records"] == 2


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("a.txt", b"fine\nbad \xff", "a.txt, line 2: not valid UTF-8"),
        ("a.txt", "text".encode("utf-16-le"), "a.txt, line 1: not valid UTF-8"),
        ("a.txt", b"\n\n", "a.txt: no text"),
        ("a.jsonl", b'{"text": "a"}\n{"text": ', "a.jsonl, line 2: expected one JSON object"),
        ("a.jsonl", b'{"body": "a"}', r"line 1: no field 'text' among \['body'\]"),
        ("a.jsonl", b'{"text": 3}', "line 1: .*not text"),
        ("a.jsonl", b'{"text": "\\ud800"}', "line 1: not valid UTF-8"),
        ("a.jsonl", b"[" * 100_000, "line 1: .*too deep"),
        ("a.txt.gz", gzip.compress(LINES)[:-9], "cannot read a.txt.gz"),
        ("a.txt.zst", pa.compress(LINES, "zstd", asbytes=True)[:-5], "cannot read a.txt.zst"),
        ("a.txt.xz", lzma.compress(LINES)[:-30], "cannot read a.txt.xz"),
        ("a.parquet", create_columnar_file(pq.ParquetWriter)[:-9], "cannot read a.parquet"),
        ("a.csv", b"id,text\n1,a\n2,b,c", "a.csv, line 3: 3 fields, where the header has 2"),
        ("a.csv", b'id,text\n1,"open\n2,b', "a.csv, line 2: unexpected end"),
        ("a.csv", b"id,body\n1,a", "a.csv, line 1: no field 'text'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_file_is_reported_and_leaves_no_output(prepare_ids, name, content, message):
    with pytest.raises(UserError, match=message):
        prepare_ids(name, content)
    assert [path.name for path in Path().iterdir() if "out" in path.name] == []


def test_control_tokens_in_input_are_encoded_as_plain_text(prepare_ids):
    ids = prepare_ids("a.txt", b"a [MASK] b [SEP]")
    assert not {0, 2, 3, 4} & set(ids[:-1]) and len(ids) > 6


def test_saved_truncation_and_padding_are_ignored(prepare_ids, tokenizer):
    saved = Tokenizer.from_str(tokenizer.to_str())
    saved.enable_truncation(2)
    saved.enable_padding(length=40)
    saved.save("saved.json")
    assert prepare_ids("a.txt", LINES, tokenizer="saved.json") == encode_documents(tokenizer, DOCUMENTS)


def test_existing_output_directory_is_not_overwritten(prepare_ids):
    Path("out").mkdir()
    Path("out/notes").write_text("mine")
    with pytest.raises(UserError, match="out already exists"):
        prepare_ids("a.txt", LINES)
    assert Path("out/notes").read_text() == "mine"


def read_document_set(directory, split):
    text = " ".join(map(str, read_stored_ids(directory, split))) + " "
    return set(text.split(" 3 ")) - {""}


def test_split_is_by_document_and_stable_when_data_is_added(prepared_directory, tokenizer):
    splits = {split: read_document_set(prepared_directory, split) for split in ("train", "val", "test")}
    all_documents = {" ".join(map(str, encode_documents(tokenizer, [text])[:-1])) for text in generate_sentences(3000)}
    assert set.union(*splits.values()) == all_documents and sum(map(len, splits.values())) == 3000
    assert 240 < len(splits["val"]) < 360

    Path("more.txt").write_text("\n".join(reversed(list(generate_sentences(4000)))))
    prepare_directory(DataConfig(sources=["more.txt"], tokenizer=prepared_directory, split=[8, 1, 1]), Path("more"))
    assert all(documents <= read_document_set("more", split) for split, documents in splits.items())


@given(st.lists(st.text("ab \n", max_size=40), max_size=4), st.sampled_from(["line", "file"]))
def test_chunks_concatenate_to_their_documents(tmp_path_factory, lines, unit):
    path = tmp_path_factory.getbasetemp() / "chunks.txt"
    text = "\n".join(lines)
    path.write_text(text)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(documents_module, "CHUNK_CHARS", 8)
        document_chunks = documents_module.read_document_chunks(
            Source(str(path), "text", document_unit=unit), DataConfig()
        )
        chunks = [(chunk.text.decode(), chunk.ends_document) for chunk in document_chunks]
    joined = "".join(chunk + "\0" * is_last for chunk, is_last in chunks).split("\0")[:-1]
    expected_documents = [document for document in (text.split("\n") if unit == "line" else [text]) if document.strip()]
    assert [document.strip() for document in joined] == [document.strip() for document in expected_documents]
    assert all(len(chunk) <= 8 for chunk, _ in chunks)


@pytest.mark.parametrize("tokenizer_type, size", [("wordpiece", 120), ("bpe", 330)])
def test_tokenizer_training_is_deterministic(tokenizer_type, size):
    texts = list(generate_sentences(300))
    first = train_tokenizer(texts, size, tokenizer_type)
    assert [first.id_to_token(i) for i in range(5)] == ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    assert first.get_vocab_size() == size and len(first.get_added_tokens_decoder()) == 5
    assert all(train_tokenizer(texts, size, tokenizer_type).get_vocab() == first.get_vocab() for _ in range(3))


def test_large_alphabet_does_not_exceed_vocab_size():
    assert train_tokenizer(["".join(map(chr, range(0x400, 0x2000)))], 100, "wordpiece").get_vocab_size() <= 100


def test_sources_are_cached_until_they_change():
    Path("a.txt").write_text("\n".join(generate_sentences(200)))
    config = DataConfig(sources=["a.txt"], vocab_size=300)
    first = open_corpus(config)
    assert open_corpus(config).mix == first.mix
    assert open_corpus(DataConfig(sources=["a.txt"], vocab_size=301)).mix != first.mix
    Path("a.txt").write_text("\n".join(generate_sentences(201)))
    assert open_corpus(config).mix != first.mix


def test_missing_tokenizer_error_contains_its_path():
    with pytest.raises(UserError, match="gone.json"):
        load_tokenizer("gone.json")


def test_extract_prose_drops_code_and_markup():
    docstring = (
        "Return the :class:`Tensor` that holds\n    the sum.\n\n    >>> add these two things\n\n    x = f(y) + 1"
    )
    assert list(extract_prose(docstring)) == ["Return the Tensor that holds the sum."]


def test_quotes_in_unquoted_tsv_are_literal(prepare_ids, tokenizer):
    texts = ['"The fox', 'the bee"', '"Old," the goat']
    content = "".join(f"{i}\t{text}\n" for i, text in [("id", "body"), *enumerate(texts)])
    assert prepare_ids("a.tsv", content.encode(), text_column="body") == encode_documents(tokenizer, texts)


def test_directory_glob_and_hub_sources_give_the_same_ids(prepared_directory, tokenizer):
    datasets = pytest.importorskip("datasets")
    data = datasets.Dataset.from_dict({"text": DOCUMENTS})
    data.save_to_disk("saved")
    data.to_parquet("hub/data/train-00000-of-00001.parquet")
    Path("saved/.hidden.txt").write_text("never read")
    for number, source in enumerate(["saved", "hub/**/*.parquet", "hf:hub", "hf:hub::train"]):
        prepare_directory(
            DataConfig(sources=[source], tokenizer=prepared_directory, split=[1, 0, 0]), Path(f"out{number}")
        )
        assert read_stored_ids(f"out{number}") == encode_documents(tokenizer, DOCUMENTS)
    with pytest.raises(UserError, match="cannot read hf:hub::nope"):
        prepare_directory(DataConfig(sources=["hf:hub::nope"], tokenizer=prepared_directory), Path("out"))


def test_duplicates_are_dropped_and_counted_in_the_report(prepared_directory, tokenizer, capsys, monkeypatch):
    monkeypatch.setattr(documents_module, "CHUNK_CHARS", 8)
    texts = ["the old fox eats", "bee", "the old fox hides", "§"]
    Path("a.txt").write_text("\n".join([texts[0], texts[1], texts[0], texts[2], texts[1], texts[3]]))
    options = ["--out=out", "--tokenizer", prepared_directory, "--split=1,0,0", "--deduplicate"]
    report = run_cli_json(capsys, "prepare", "a.txt", *options)
    ids = encode_documents(tokenizer, texts)
    assert read_stored_ids("out") == ids
    assert (report["documents"], report["duplicates"], report["tokens"]) == (4, 2, len(ids))
    assert report["unknown_share"] == 1 / len(ids)
    assert run_cli_json(capsys, "prepare", "a.txt", *options) == report


def test_vocabulary_over_65536_prepares_to_uint32(prepare_ids, capsys):
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(70_000)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    words.save("wide.json")
    prepare_ids("a.txt", b"w69999 w7\n" * 200, tokenizer="wide.json")
    assert read_stored_ids("out", dtype="<u4") == [69_999, 7, 70_003] * 200
    assert json.loads(Path("out/manifest.json").read_text())["dtype"] == "uint32"
    for path in ("out", "out/train/00000.bin"):
        assert BERTDataset(path, load_tokenizer("out"), 3, frame_rows=False)[199].tolist() == [69_999, 7, 70_003]
    assert run_cli_json(capsys, "inspect", "out")["parts"]["train"]["max_id"] == 70_003


def test_largest_uint16_ids_round_trip(prepare_ids):
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(65_532)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    words.save("full.json")
    assert prepare_ids("a.txt", b"w32768 w40000", tokenizer="full.json") == [32_768, 40_000, 65_535]
    assert BERTDataset("out", load_tokenizer("out"), 3, frame_rows=False)[0].tolist() == [32_768, 40_000, 65_535]


SIGKILL_PREPARE_SCRIPT = """
import os, sys
from rampbert.cli import main
from rampbert.data.preprocessing import prepare, shard_writer as writer
prepare.BATCH_CHUNKS, prepare.COMMIT_INTERVAL_SECONDS, writer.SHARD_BYTES = 100, 0, 5000
write, remaining = writer.ShardWriter.write, [int(sys.argv[1])]
def write_then_kill(self, *args):
    write(self, *args)
    remaining[0] -= 1
    if not remaining[0]:
        [file.flush() for file in self.files.values()]
        os.kill(os.getpid(), 9)
writer.ShardWriter.write = write_then_kill
sys.exit(main(sys.argv[2:]))
"""


def test_prepare_resumes_after_sigkill():
    Path("in").mkdir()
    lines = list(generate_sentences(1500))
    Path("in/a.txt").write_text("\n".join(lines[:900]))
    Path("in/b.txt").write_text("\n".join(lines[600:]))

    def run_prepare(kill_after_chunks, output):
        options = ["prepare", "in", "--out", output, "--vocab-size=300", "--deduplicate"]
        return subprocess.run(
            [sys.executable, "-c", SIGKILL_PREPARE_SCRIPT, str(kill_after_chunks), *options], env=CHILD_ENV
        ).returncode

    assert run_prepare(0, "reference") == 0
    for _ in range(2):
        assert run_prepare(770, "out") == -9 and not Path("out").exists()
    assert run_prepare(770, "out") == 0  # of 1,800 chunks in total, so it must have resumed
    content = [{p.relative_to(d): p.read_bytes() for p in Path(d).rglob("*.*")} for d in ("reference", "out")]
    assert content[0] == content[1] and len(content[0]) > 8
    assert sorted(path.name for path in Path().iterdir()) == ["in", "out", "reference"]


@pytest.mark.parametrize("edit_earlier_text", [False, True])
def test_prepare_resumes_after_invalid_record_is_fixed(prepare_ids, tokenizer, monkeypatch, capsys, edit_earlier_text):
    monkeypatch.setattr("rampbert.data.preprocessing.prepare.BATCH_CHUNKS", 5)
    monkeypatch.setattr("rampbert.data.preprocessing.layout.HEAD_CHARS", 100)
    monkeypatch.setattr("rampbert.data.preprocessing.prepare.COMMIT_INTERVAL_SECONDS", 0)
    lines = list(generate_sentences(100))
    with pytest.raises(UserError, match="line 101"):
        prepare_ids("a.txt", "\n".join(lines).encode() + b"\n\xff")
    assert not Path("out").exists()
    lines[0] = "bee" if edit_earlier_text else lines[0]
    assert prepare_ids("a.txt", "\n".join(lines).encode()) == encode_documents(tokenizer, lines)
    assert ("preparation restarts" if edit_earlier_text else "resuming at") in capsys.readouterr().err


def test_closed_stdout_is_not_an_error(prepared_directory):
    command = [sys.executable, "-m", "rampbert", "inspect", prepared_directory]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, env=CHILD_ENV) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)
