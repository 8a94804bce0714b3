import shutil
import struct
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    SHARED_DATA_DIRECTORY,
    generate_sentences,
    get_metric_values,
    load_or_skip,
    requires_shared_data,
    run_cli_expecting_error,
    run_cli_json,
    write_config_file,
    write_shard,
)

import rampbert
from rampbert import BERTDataset, InMemoryBERTDataset, UserError
from rampbert.data.preprocessing.tokenizer_training import train_tokenizer
from rampbert.data.shards import find_shards

IDS = list(range(10, 22))


def write_llmc(magic, version, dtype):
    Path("a.bin").write_bytes(
        np.array([magic, version, 12] + [0] * 253, "<i4").tobytes() + np.array(IDS, dtype).tobytes()
    )
    return "a.bin"


def write_megatron(dtype_code, dtype):
    starts = [0, 5 * np.dtype(dtype).itemsize]
    Path("a.idx").write_bytes(b"MMIDIDX\0\0" + struct.pack("<QBQQ2i2q3q", 1, dtype_code, 2, 3, 5, 7, *starts, 0, 1, 2))
    return write_shard("a.bin", IDS, dtype)


def write_npy(array, name="a.npy"):
    with open(name, "wb") as file:
        np.save(file, array)
    return name


WRITERS = {
    "bare": lambda: write_shard("a.bin", IDS),
    "npy": lambda: write_npy(np.array(IDS, "<u2")),
    "npy named bin": lambda: write_npy(np.array(IDS, ">i4"), "a.bin"),
    "npy 2D": lambda: write_npy(np.array(IDS).reshape(3, 4)),
    "llm.c": lambda: write_llmc(20240520, 1, "<u2"),
    "llm.c uint32": lambda: write_llmc(20240801, 7, "<u4"),
    "megatron": lambda: write_megatron(8, "<u2"),
    "megatron int32": lambda: write_megatron(4, "<i4"),
}


@pytest.mark.parametrize("dataset_class", [BERTDataset, InMemoryBERTDataset])
@pytest.mark.parametrize("writer", WRITERS)
def test_headers_are_not_read_as_tokens(writer, dataset_class, tokenizer):
    for path in (WRITERS[writer](), ".", "a.*"):
        assert [i for sequence in dataset_class(path, tokenizer, 4, frame_rows=False) for i in sequence.tolist()] == IDS


@pytest.mark.parametrize("writer", WRITERS)
def test_truncated_shard_is_reported(writer):
    path = Path(WRITERS[writer]())
    path.write_bytes(path.read_bytes()[: -1 if writer == "bare" else -4])
    with pytest.raises(UserError, match=f"{path} is truncated"):
        find_shards(path)


@pytest.mark.parametrize(
    "write, message",
    [
        (lambda: write_llmc(20240522, 1, "<u2"), "not a token stream"),
        (lambda: write_npy(np.ones(4)), "must contain integers"),
        (lambda: write_npy(np.array([print], object)), "a.npy is truncated or corrupt"),
        (lambda: write_shard("a.bin", range(100, 400), "<u4"), "wider than uint16"),
        (lambda: write_shard("a.txt", IDS), "pass text to data.sources"),
        (lambda: write_megatron(6, "<f8"), "a.idx is not a Megatron index of integer"),
    ],
)
def test_file_that_is_not_a_token_shard_is_rejected(write, message):
    with pytest.raises(UserError, match=message):
        find_shards(write())


def test_prepared_directory_is_checked_against_its_manifest(prepared_directory):
    shard = Path(shutil.copytree(prepared_directory, "copy")) / "train/00000.bin"
    shard.write_bytes(shard.read_bytes()[:-2])
    for path in ("copy", "copy/train", shard):
        with pytest.raises(UserError, match="00000.bin has .* its manifest specifies"):
            find_shards(path)
    shard.unlink()
    with pytest.raises(UserError, match="00000.bin is missing"):
        find_shards("copy")


def test_tokenizer_mismatch_error_names_both_tokenizers(make_tiny_config, prepared_directory, capsys):
    other = train_tokenizer(list(generate_sentences(40)), 160, "wordpiece")
    other.save("other.json")
    message = run_cli_expecting_error(
        capsys, "train", write_config_file(make_tiny_config(data__tokenizer="other.json"))
    )
    assert str(prepared_directory / "tokenizer.json") in message and "other.json" in message
    with pytest.raises(UserError, match="was made with"):
        BERTDataset(prepared_directory, other, 16)


def test_held_out_files_in_a_directory_are_excluded_from_training(make_tiny_config, prepared_directory):
    for name in ("web_train_1.bin", "web_val_0.bin", "test.bin"):
        write_shard(f"d/{name}", np.arange(4000) % 100 + 5)
    assert [shard.path.name for shard in find_shards("d")] == ["web_train_1.bin"]
    assert [shard.path.name for shard in find_shards("d", "val")] == ["web_val_0.bin"]
    assert get_metric_values(
        rampbert.train(make_tiny_config(data__train_path="d", data__tokenizer=prepared_directory)).metrics, "val_loss"
    )


def test_inspect_reports_a_prepared_directory(prepared_directory, capsys):
    report = run_cli_json(capsys, "inspect", prepared_directory)
    ids = np.fromfile(prepared_directory / "val/00000.bin", "<u2")
    val = report["parts"]["val"]
    assert (val["tokens"], val["documents"], val["min_id"], val["max_id"]) == (len(ids), sum(ids == 3), 3, ids.max())
    assert " in the " in report["samples"][0]["sample"]


@requires_shared_data
def test_inspect_reads_nanogpt_and_megatron_shards(capsys):
    splits = run_cli_json(capsys, "inspect", SHARED_DATA_DIRECTORY / "shards/nanogpt")["parts"]
    assert (splits["train"]["tokens"], splits["val"]["tokens"]) == (305_970, 8_539)
    summary = run_cli_json(capsys, "inspect", SHARED_DATA_DIRECTORY / "shards/megatron")["parts"]["train"]
    assert (summary["documents"], summary["tokens"], summary["max_id"]) == (1000, 1_361_845, 4999)


@requires_shared_data
def test_nanogpt_shards_train_with_a_mask_token_added(make_tiny_config, capsys):
    name, directory = "openai-community/gpt2", SHARED_DATA_DIRECTORY / "shards/nanogpt"
    dataset = BERTDataset(directory / "val.bin", load_or_skip(rampbert.load_tokenizer, name), 8539, frame_rows=False)
    assert rampbert.load_tokenizer(name).decode(dataset[0].tolist()) == (directory / "val.txt").read_bytes().decode()
    run = rampbert.train(make_tiny_config(data__train_path=directory, data__tokenizer=name, train__masking="word"))
    assert len(run_cli_json(capsys, "fill", run.dir, "to be or [MASK] to be")["guesses"]) == 5
