"""Source discovery, and document boundaries in each format."""

import bz2
import json
import os
import textwrap
import threading
from itertools import groupby
from pathlib import Path

import pytest
from helpers import generate_sentences, read_stored_ids, run_cli_expecting_error, run_cli_json

import rampbert
from rampbert import UserError, load_tokenizer
from rampbert.config import DataConfig
from rampbert.data.preprocessing.prepare import prepare_directory
from rampbert.data.preprocessing.readers import read_records
from rampbert.data.preprocessing.sources import Source

ARTICLES = ["Café\n\nFirst line.\nSecond line.", "Fox\n\nIt hides."]
WIKI_FORMATS = {
    "doc": "".join(f'<doc id="{i}" url="u" title="t">\n{text}\n\n</doc>\n' for i, text in enumerate(ARTICLES)),
    "json": "".join(json.dumps({"id": i, "title": "t", "text": text}) + "\n" for i, text in enumerate(ARTICLES)),
}


def write_files(files):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())


def read_documents(*sources, **options):
    manifest = prepare_directory(DataConfig(sources=sources, split=[1, 0, 0], vocab_size=300, **options), Path("out"))
    groups = groupby(read_stored_ids("out"), key=(3).__eq__)
    documents = [load_tokenizer("out").decode(list(ids)) for is_separator, ids in groups if not is_separator]
    return documents, manifest["skipped_files"]


@pytest.mark.parametrize("wiki_format", WIKI_FORMATS)
@pytest.mark.parametrize("name, source", [("wiki_00", "in"), ("wiki_00.bz2", "in"), ("wiki_00", "in/AA/wiki_00")])
def test_wikiextractor_output_gives_one_document_for_each_article(wiki_format, name, source):
    content = WIKI_FORMATS[wiki_format].encode()
    write_files({f"in/AA/{name}": bz2.compress(content) if "bz2" in name else content, "in/README.md": "About."})
    assert read_documents(source) == (ARTICLES, {"in/README.md": "dataset description"} if source == "in" else {})


def test_truncated_wikiextractor_file_is_an_error():
    write_files({"wiki_00": WIKI_FORMATS["doc"][:-8]})
    with pytest.raises(UserError, match="wiki_00 is truncated"):
        read_documents("wiki_00")


def test_source_tree_keeps_indentation_and_reports_skipped_files(capsys):
    code = {"in/a.py": "def f():\n\n    return 1", "in/b/c.RS": "  fn main() {\n\tx\n}"}
    write_files(code | {"in/package.json": '{\n "a": 1\n}', "in/logo.png": b"\x89PNG\0", "in/.git/HEAD": "x"})
    documents, skipped = read_documents("in")
    assert documents == list(code.values()) and set(skipped) == {"in/package.json", "in/logo.png", "in/.git"}
    message = capsys.readouterr().err
    assert "skipped 3 path(s)" in message and all(name in message for name in skipped)


def test_dataset_with_a_wrong_column_is_not_skipped_in_favour_of_its_scripts():
    write_files({"in/a.py": "x = 1", "in/b.py": "y = 2", "in/data.jsonl": '{"body": "a"}'})
    with pytest.raises(UserError, match="no field 'text'"):
        read_documents("in")


@pytest.mark.parametrize("source", ["in", "in/*/*.txt", "in/**/*.txt"])
def test_unreadable_directory_is_an_error(source, monkeypatch):
    write_files({"in/open/a.txt": "a", "in/private/b.txt": "b"})
    iterdir = Path.iterdir

    def deny_private(path):  # root ignores file modes
        if path.name == "private":
            raise PermissionError(13, "Permission denied")
        return iterdir(path)

    monkeypatch.setattr(Path, "iterdir", deny_private)
    with pytest.raises(UserError, match="cannot read the directory in/private"):
        read_documents(source)


@pytest.mark.parametrize("source", ["in", "in/**/*.txt"])
@pytest.mark.parametrize("target", ["..", "link.txt"])
def test_symlink_loop_is_an_error(source, target):
    write_files({"in/sub/a.txt": "a"})
    Path("in/sub/link.txt").symlink_to(target)
    with pytest.raises(UserError, match="link.txt is a symlink loop"):
        read_documents(source)


def test_pipe_is_read_once_or_rejected(prepared_directory, capsys):
    os.mkfifo("pipe")
    assert "pipe is a pipe" in run_cli_expecting_error(capsys, "prepare", "pipe", "--out=out")
    assert "pipe is a pipe" in run_cli_expecting_error(capsys, "train", "base", "--data.sources=pipe")
    threading.Thread(target=Path("pipe").write_text, args=["\n".join(generate_sentences(100))], daemon=True).start()
    assert run_cli_json(capsys, "prepare", "pipe", "--out=out", "--tokenizer", prepared_directory)["documents"] == 100


def test_quote_that_spans_tsv_records_is_an_error_and_a_quoted_line_break_is_not():
    write_files({"a.tsv": 'text\tlabel\n"open\t0\nplain\t1\n15"\t0\n', "b.tsv": 'text\tlabel\n"two\nlines"\t0\n'})
    with pytest.raises(UserError, match="a.tsv, line 2: a quote .* spans 3 lines"):
        read_documents("a.tsv")
    assert read_documents("b.tsv")[0] == ["two\nlines"]


@pytest.mark.parametrize("layout", ["wrapped", "wrapped, by line", "one sentence per line"])
def test_hard_wrapped_prose_is_read_by_paragraph_and_logged(layout, capsys):
    groups = [list(generate_sentences(9, seed)) for seed in range(6)]
    paragraphs = [textwrap.fill(" ".join(group), 72) if "wrapped" in layout else "\n".join(group) for group in groups]
    write_files({"a.txt": "\n\n".join(paragraphs)})
    documents, _ = read_documents("a.txt", documents="line" if "by line" in layout else None)
    assert documents == (paragraphs if layout == "wrapped" else "\n".join(paragraphs).split("\n"))
    assert ("--documents" in capsys.readouterr().err) == (layout == "wrapped")


def test_oversized_record_is_rejected(monkeypatch):
    monkeypatch.setattr("rampbert.data.preprocessing.readers.MAX_RECORD_CHARS", 100_000)
    write_files({"a.jsonl": json.dumps({"text": "a" * 200_000})})
    with pytest.raises(UserError, match="line 1: the record exceeds 100,000"):
        read_documents("a.jsonl")


def test_hub_dataset_decodes_only_the_text_column():
    datasets = pytest.importorskip("datasets")
    features = datasets.Features({"text": datasets.Value("string"), "image": datasets.Image()})
    columns = {"text": ["fox"], "image": [{"bytes": b"not an image", "path": None}]}
    datasets.Dataset.from_dict(columns, features).to_parquet("hub/train.parquet")
    assert list(read_records(Source("hf:hub", "hub"), ["text"])) == [(1, ["fox"])]


def test_interrupted_prepare_retrains_its_tokenizer_if_a_later_source_changed(monkeypatch):
    write_files({"a.txt": "\n".join(generate_sentences(100)), "b.txt": "unrelated"})
    monkeypatch.setattr("rampbert.data.preprocessing.prepare.BATCH_CHUNKS", 5)
    monkeypatch.setattr("rampbert.data.preprocessing.prepare.COMMIT_INTERVAL_SECONDS", 0)
    write = rampbert.data.preprocessing.shard_writer.ShardWriter.write
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(
            "rampbert.data.preprocessing.shard_writer.ShardWriter.write",
            lambda writer, *args: write(writer, *args) if writer.state["pieces"] < 50 else 1 / 0,
        )
        read_documents("a.txt", "b.txt")
    write_files({"b.txt": "zyzzyva\n" * 500})
    read_documents("a.txt", "b.txt")
    assert load_tokenizer("out").token_to_id("zyzzyva") is not None


@pytest.mark.parametrize("name", ["runs/mien", "prepard", "vocab.txt", "hf:runs/mien"])
def test_mistyped_local_path_is_not_sent_to_the_hub(name, monkeypatch):
    write_files({"runs/mine/a": "", "prepared/a": ""})
    monkeypatch.setattr("rampbert.utils.hub.download_file", lambda *_: pytest.fail("queried the Hub"))
    if name.startswith("hf:"):
        pytest.importorskip("datasets")
    with pytest.raises(UserError, match="no such file or directory"):
        read_documents(name) if name.startswith("hf:") else load_tokenizer(name)


def test_quote_that_swallows_the_records_of_one_column_is_an_error():
    write_files({"a.tsv": 'text\n"open\nplain\n15"\n'})
    with pytest.raises(UserError, match="a.tsv, line 2: a quote"):
        read_documents("a.tsv")


def test_project_files_and_anything_in_a_run_directory_are_skipped():
    project = {"in/package.json": "{\n}", "in/tsconfig.json": "{\n}"}
    run = {"in/run/run.json": "{}", "in/run/config.yaml": "", "in/run/notes.md": "notes"}
    write_files({"in/a.js": "f()"} | project | run)
    documents, skipped = read_documents("in")
    assert documents == ["f()"] and set(skipped) == {*project, "in/run"}
