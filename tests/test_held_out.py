"""Held-out data is never trained on, and data on which a run would learn nothing is rejected."""

import random
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    ROOT,
    generate_sentences,
    read_stored_ids,
    run_cli_expecting_error,
    run_cli_json,
    write_config_file,
    write_shard,
)
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, pre_tokenizers

import rampbert
from rampbert import UserError
from rampbert.config import DataConfig
from rampbert.data.corpus import list_shards, open_corpus
from rampbert.data.overlap import remove_training_documents
from rampbert.data.preprocessing.documents import compute_split_hash
from rampbert.data.preprocessing.prepare import prepare_directory
from rampbert.data.shards import find_shards

IDS = np.arange(4000) % 100 + 5


@pytest.mark.parametrize(
    "train_path, val_path, val_name",
    [
        ("shards/*.bin", "shards/val.bin", "val.bin"),
        ("shards/*.bin", None, "val.bin"),
        ("shards", "shards/b.bin", "b.bin"),
        (["shards/a.bin", "shards/b.bin"], "link.bin", "b.bin"),
    ],
)
def test_held_out_file_is_excluded_from_training(prepared_directory, train_path, val_path, val_name):
    write_shard("shards/a.bin", IDS)
    Path("link.bin").hardlink_to(write_shard(f"shards/{val_name}", IDS))
    mix = open_corpus(DataConfig(train_path=train_path, val_path=val_path, tokenizer=prepared_directory)).mix
    assert [shard.path.name for shard in list_shards(mix, "train")] == ["a.bin"]
    assert [shard.path.samefile(f"shards/{val_name}") for shard in list_shards(mix, "val")] == [True]


def test_training_only_on_held_out_files_is_an_error(prepared_directory):
    with pytest.raises(UserError, match="every training file is also held out"):
        open_corpus(DataConfig(train_path=write_shard("a.bin", IDS), val_path="a.bin", tokenizer=prepared_directory))


@given(
    st.lists(st.sampled_from(["fox", "Straße", "café", "ΟΔΟΣ", "ılık", "中文"]), min_size=1), st.sampled_from([1, 500])
)
def test_copies_in_another_case_or_spacing_have_one_split_hash(words, repeats):
    text = " ".join(words * repeats)
    copies = [text.upper(), text.lower(), "  " + text.replace(" ", " \n\t\u00a0"), text.replace("é", "e\u0301")]
    assert (
        {compute_split_hash(copy) for copy in copies} == {compute_split_hash(text)} != {compute_split_hash("x" + text)}
    )


def test_built_in_configs_use_the_default_split():
    paths = [path for path in ROOT.glob("configs/*.yaml") if path.stem != "sweep"]
    assert {rampbert.load_config(path).data.split for path in paths} == {DataConfig().split}


@pytest.mark.parametrize("seed", range(4))
def test_default_split_gives_a_corpus_of_few_documents_validation_data(prepared_directory, seed):
    Path("a.txt").write_text("\n".join(" ".join(generate_sentences(500, 10 * seed + index)) for index in range(8)))
    splits = prepare_directory(DataConfig(sources=["a.txt"], tokenizer=prepared_directory), Path("out"))["parts"]
    assert 1 <= splits["val"]["documents"] <= 3 and splits["train"]["documents"] >= 5


def test_eval_defaults_to_the_runs_own_data_and_never_scores_its_training_text(
    make_tiny_config, text_file, capsys, monkeypatch
):
    shutil.copy(text_file, "a.txt")
    run = rampbert.train(
        make_tiny_config(data__sources="a.txt", data__vocab_size=300, data__split=[8, 1, 1], run__dir="run")
    )
    train_summary = run_cli_json(capsys, "inspect", open_corpus(run.config.data).mix[""].train_path[0])["parts"][
        "train"
    ]
    metrics = run.metrics
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    for split, data in [("val", []), ("val", ["--data=../a.txt"]), ("test", [])]:
        scores = run_cli_json(capsys, "eval", "../run", f"--part={split}", "--device=cpu", *data)
        assert scores[f"{split}_loss"] == pytest.approx(metrics[f"{split}_loss"][-1], abs=1e-5)

    prepare_directory(DataConfig(sources=[text_file], tokenizer="../run", split=[1, 1, 0]), Path("other_split"))
    assert run_cli_json(capsys, "eval", "../run", "--data=other_split")["excluded_training_documents"] > 500
    assert (
        run_cli_json(capsys, "eval", "../run", "--data", text_file)["excluded_training_documents"]
        == train_summary["documents"]
    )
    Path("new.txt").write_text("\n".join(f"The bee waits {index} days." for index in range(20)))
    scores = run_cli_json(capsys, "eval", "../run", "--data=new.txt")
    assert scores["sequences"] > 5 and "excluded_training_documents" not in scores


def test_eval_divides_text_as_the_prepared_training_data_was(make_tiny_config):
    Path("a.txt").write_text("\n\n".join("\n".join(generate_sentences(3, seed)) for seed in range(200)))
    report = rampbert.prepare("a.txt", "out", vocab_size=300, documents="paragraph", split=[8, 2, 0])
    run = rampbert.train(make_tiny_config(data__train_path="out"))
    assert rampbert.evaluate(run.dir, "a.txt")["excluded_training_documents"] == report["parts"]["train"]["documents"]


def test_training_documents_are_removed_across_block_boundaries(monkeypatch):
    monkeypatch.setattr("rampbert.data.overlap.BLOCK_TOKENS", 8)
    train = find_shards(write_shard("train.bin", [5, 6, 3, 7, 7, 7, 7, 7, 8, 3, 9, 3]))
    held_out = find_shards(write_shard("val.bin", [6, 5, 3, 9, 3, 7, 7, 7, 7, 7, 8, 3, 9, 9, 3]))
    kept_ids, removed_count = remove_training_documents(held_out, train, 3)
    assert (kept_ids.tolist(), removed_count) == ([6, 5, 3, 9, 9, 3], 2)


def test_largely_unknown_corpus_is_rejected_up_to_the_limit(make_tiny_config, prepared_directory, capsys):
    Path("a.txt").write_text(("the fox hides in the forest " * 2 + "ф" * 44 + "\n") * 50)  # one token in 13
    message = run_cli_expecting_error(capsys, "prepare", "a.txt", "--out=out", "--tokenizer", prepared_directory)
    assert "50% of a.txt is [UNK]" in message and str(prepared_directory) in message
    options = {"data__train_path": write_shard("a.bin", [1, 9] * 2000), "data__tokenizer": prepared_directory}
    message = run_cli_expecting_error(capsys, "train", write_config_file(make_tiny_config(**options)))
    assert "50% of a.bin is [UNK]" in message and str(prepared_directory) in message
    assert rampbert.train(make_tiny_config(data__max_unknown_fraction=0.6, **options)).finished


def test_validation_without_maskable_tokens_is_an_error(make_tiny_config):
    with pytest.raises(UserError, match="val.bin: .* no token to predict"):
        rampbert.train(make_tiny_config(data__val_path=write_shard("val.bin", [1, 3] * 200)))
    assert not Path("runs").exists()


def test_word_masking_that_cannot_reach_its_probability_is_an_error(make_tiny_config):
    rng = random.Random(0)
    Path("a.txt").write_text("\n".join("".join(rng.choices("ACDEFGHIKL", k=200)) for _ in range(100)))
    with pytest.raises(UserError, match="train.masking=word masks .*, not the requested 15.0%"):
        rampbert.train(make_tiny_config(data__sources="a.txt", data__vocab_size=300, train__masking="word"))


def test_shard_of_one_token_documents_is_not_mistaken_for_a_wider_dtype(prepared_directory, tokenizer):
    Path("a.txt").write_text("fox\n" * 400)
    prepare_directory(DataConfig(sources=["a.txt"], tokenizer=prepared_directory, split=[1, 0, 0]), Path("out"))
    assert (
        find_shards("out")[0].read(0, 800).tolist() == read_stored_ids("out") == [tokenizer.token_to_id("fox"), 3] * 400
    )


@pytest.mark.parametrize("model", [models.BPE(), models.WordPiece(unk_token="<UNK>")], ids=["dropped", "other name"])
def test_text_lost_without_a_standard_unknown_token_is_rejected(model):
    tokenizer = Tokenizer(model)
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    trainer = tokenizer.model.get_trainer()
    trainer.special_tokens, trainer.show_progress = ["<UNK>"], False
    tokenizer.train_from_iterator(["fox"], trainer)
    tokenizer.save("latin.json")
    Path("a.txt").write_text("fox лисица\n" * 50)
    with pytest.raises(UserError, match="67% of a.txt is .UNK. or dropped"):
        rampbert.prepare("a.txt", "out", tokenizer="latin.json")


def test_shard_that_its_name_keeps_out_of_training_is_named(prepared_directory, capsys):
    for name in ("news", "blood_test", "dev_forum", "val"):
        write_shard(f"shards/{name}.bin", IDS)
    open_corpus(DataConfig(train_path="shards/*.bin", val_path="shards/val.bin", tokenizer=prepared_directory))
    output = capsys.readouterr().err
    assert "blood_test.bin is test data" in output and "dev_forum.bin is unused" in output


def test_eval_finds_the_runs_shards_after_its_sources_have_moved(make_tiny_config, text_file):
    shutil.copy(text_file, "a.txt")
    run = rampbert.train(make_tiny_config(data__sources="a.txt", data__vocab_size=300))
    Path("a.txt").rename("b.txt")
    assert rampbert.evaluate(run.dir, "b.txt")["excluded_training_documents"] > 2800
