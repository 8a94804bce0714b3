import os
from dataclasses import replace
from itertools import groupby
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import generate_sentences, write_shard
from hypothesis import given
from hypothesis import strategies as st

from rampbert import BERTDataset, InMemoryBERTDataset, UserError, get_dataloader
from rampbert.config import TrainConfig
from rampbert.data.dataloader import EvalDataset
from rampbert.data.preprocessing.tokenizer_training import train_tokenizer
from rampbert.data.rng import fold_in, permute

CONFIG = TrainConfig(seq_len=16, micro_batch_size=4, max_batch_size=4, mask_prob=0.3)


def concatenate_batches(batches):
    batches = list(batches)
    return {name: torch.cat([batch[name] for batch in batches]) for name in batches[0]}


def restore_masked_tokens(batch):
    corrupted_ids = batch["input_ids"].gather(1, batch["positions"])
    return batch["input_ids"].scatter(
        1, batch["positions"], torch.where(batch["labels"] >= 0, batch["labels"], corrupted_ids)
    )


def test_fold_in_matches_splitmix64():
    assert fold_in(1234567, [0, 1]).tolist() == [6457827717110365317, 3203168211198807973]


@given(st.integers(1, 3000), st.integers(0, 2**63))
def test_permute_is_a_permutation(size, key):
    assert sorted(permute(np.arange(size), size, key).tolist()) == list(range(size))


def test_permute_is_uniform_over_keys():
    counts = np.bincount(permute(np.zeros(20_000), 10, fold_in(0, np.arange(20_000))))
    assert abs(counts - 2000).max() < 150


@pytest.mark.parametrize("dataset_class", [BERTDataset, InMemoryBERTDataset])
def test_sequences_are_consecutive_tokens_of_one_shard(dataset_class, tokenizer):
    for name, ids in [("d/2.bin", range(10, 21)), ("d/3.bin", [9]), ("d/10.bin", range(30, 35))]:
        write_shard(name, ids)
    expected = [[2, 11, 12, 13, 3], [2, 16, 17, 18, 3], [2, 31, 32, 33, 3]]
    assert [sequence.tolist() for sequence in dataset_class("d", tokenizer, 5)] == expected
    assert dataset_class("d/*.bin", tokenizer, 5, frame_rows=False)[-1].tolist() == [30, 31, 32, 33, 34]
    assert len(dataset_class("d", tokenizer, 5, max_seqs=2)) == 2


def test_unusable_shards_are_reported(tokenizer):
    Path("empty").mkdir()
    with pytest.raises(UserError, match="empty contains no shards"):
        BERTDataset("empty", tokenizer, 4)
    with pytest.raises(UserError, match="short.bin.* 3 tokens, and a sequence needs 4"):
        BERTDataset(write_shard("short.bin", [5, 6, 7]), tokenizer, 4)
    with pytest.raises(UserError, match="few.bin gives 2 sequences, fewer than one micro-batch of 4"):
        get_dataloader(write_shard("few.bin", [5] * 32), tokenizer, CONFIG)
    with pytest.raises(UserError, match="wide.bin contains the id 40000"):
        BERTDataset(write_shard("wide.bin", [5, 40_000, 7]), tokenizer, 3)[0]


@pytest.mark.parametrize("change", [{"in_memory": True}, {"train_workers": 2}, {"micro_batch_size": 2}])
def test_examples_depend_only_on_seed_and_position(prepared_directory, tokenizer, change):
    config = replace(CONFIG, epochs=2, max_train_seqs=50)
    reference = concatenate_batches(get_dataloader(prepared_directory, tokenizer, config))
    torch.testing.assert_close(
        concatenate_batches(get_dataloader(prepared_directory, tokenizer, replace(config, **change))), reference
    )
    resumed = concatenate_batches(get_dataloader(prepared_directory, tokenizer, replace(config, **change), start=60))
    torch.testing.assert_close(resumed, {name: tensor[60:] for name, tensor in reference.items()})
    assert not concatenate_batches(get_dataloader(prepared_directory, tokenizer, config, seed=1))["input_ids"].equal(
        reference["input_ids"]
    )


def test_each_epoch_is_a_new_permutation(tokenizer):
    shard = write_shard("a.bin", np.repeat(np.arange(10, 28), 16))
    batch = concatenate_batches(get_dataloader(shard, tokenizer, replace(CONFIG, epochs=2)))
    token_ids = restore_masked_tokens(batch)[:, 1].tolist()
    assert sorted(token_ids[:18]) == sorted(token_ids[18:]) == list(range(10, 28)) and token_ids[:18] != token_ids[18:]


def test_identical_sequences_get_different_masks(tokenizer):
    shard = write_shard("a.bin", np.tile(np.arange(10, 74), 16))
    batch = concatenate_batches(
        get_dataloader(shard, tokenizer, replace(CONFIG, seq_len=64, epochs=3, train_workers=2))
    )
    assert len({frozenset(sequence) for sequence in batch["positions"].tolist()}) == 48


def test_masking_is_80_10_10_and_skips_special_tokens(tokenizer):
    stored = np.random.default_rng(0).integers(0, 160, (6000, 128))
    config = replace(CONFIG, seq_len=128, mask_prob=0.15, micro_batch_size=500, max_batch_size=500)
    batch = concatenate_batches(get_dataloader(write_shard("a.bin", stored), tokenizer, config))
    originals, is_predicted = restore_masked_tokens(batch), batch["labels"] >= 0
    assert sorted(originals[:, 1:-1].tolist()) == sorted(stored[:, 1:-1].tolist())

    labels, corrupted_ids = (
        batch["labels"][is_predicted],
        batch["input_ids"].gather(1, batch["positions"])[is_predicted],
    )
    assert len(labels) > 100_000 and len(labels) / (originals > 4).sum() == pytest.approx(0.15, abs=0.001)
    assert labels.min() > 4 and corrupted_ids.min() == 4
    assert (corrupted_ids == 4).float().mean() == pytest.approx(0.8, abs=0.005)
    assert (corrupted_ids == labels).float().mean() == pytest.approx(0.1, abs=0.005)
    by_position = batch["positions"][is_predicted].bincount()[1:].float()
    assert len(by_position) == 126 and (by_position / by_position.mean() - 1).abs().max() < 0.15


def test_validation_is_one_fixed_sample(tokenizer):
    shard, config = write_shard("a.bin", np.repeat(np.arange(10, 110), 102)), replace(CONFIG, seq_len=102)
    first = concatenate_batches(EvalDataset(shard, tokenizer, config, "val", 30).iterate_batches(8))
    other = replace(config, seed=5, mask_prob=0.5, masking="span")
    torch.testing.assert_close(
        concatenate_batches(EvalDataset(shard, tokenizer, other, "val", 30).iterate_batches(7)), first
    )
    assert (first["labels"] >= 0).sum(1).tolist() == [15] * 30
    sampled = set(restore_masked_tokens(first)[:, 1].tolist())
    assert len(sampled) == 30 and max(sampled) > 90 and min(sampled) < 30


def test_two_ranks_with_two_workers_read_each_sequence_once(tokenizer):
    shard = write_shard("a.bin", np.repeat(np.arange(10, 26), 16))
    config = replace(CONFIG, train_workers=2)
    ranks = [list(get_dataloader(shard, tokenizer, config, rank=rank, world_size=2)) for rank in (0, 1)]
    combined = concatenate_batches(half for halves in zip(*ranks, strict=True) for half in halves)
    assert sorted(restore_masked_tokens(combined)[:, 1].tolist()) == list(range(10, 26))
    torch.testing.assert_close(combined, concatenate_batches(get_dataloader(shard, tokenizer, CONFIG)))


def test_many_shards_are_shuffled_together_with_few_open_files(tokenizer):
    for number in range(150):
        write_shard(f"d/{number}.bin", [5 + number] * 32)
    loader = get_dataloader("d", tokenizer, CONFIG)
    open_before = len(os.listdir("/dev/fd"))
    order = restore_masked_tokens(concatenate_batches(loader))[:, 1]
    assert len(os.listdir("/dev/fd")) <= open_before + 64
    assert sorted(order.tolist()) == sorted(list(range(5, 155)) * 2) and len(set(order[:20].tolist())) > 16


def test_large_start_offset_does_not_read_skipped_sequences(tokenizer, monkeypatch):
    with open("huge.bin", "wb") as file:
        file.seek(2**33)
        file.write(np.arange(10, 26, dtype="<u2").tobytes())
    assert BERTDataset("huge.bin", tokenizer, 16)[2**28].tolist() == [2, *range(11, 25), 3]
    loader, reads, pread = get_dataloader("huge.bin", tokenizer, CONFIG, start=1_000_000), [], os.pread
    monkeypatch.setattr(os, "pread", lambda *args: reads.append(args) or pread(*args))
    next(iter(loader))
    assert 0 < len(reads) <= 2048


def tokenize_sample_text(tokenizer_type):
    texts = [
        f"{sentence} Unbelievably, photosynthesis's naïve {number}"
        for number, sentence in enumerate(generate_sentences(900))
    ]
    tokenizer = train_tokenizer(texts[:50], 300 if tokenizer_type == "bpe" else 100, tokenizer_type)
    encodings = tokenizer.encode_batch([f" {text}" for text in texts], add_special_tokens=False)
    words = [(number, word) for number, encoding in enumerate(encodings) for word in encoding.word_ids]
    return tokenizer, [index for encoding in encodings for index in encoding.ids], words


@pytest.mark.parametrize("tokenizer_type", ["wordpiece", "bpe"])
@pytest.mark.parametrize("masking", ["word", "span"])
def test_word_and_span_masking_cover_complete_words(tokenizer_type, masking):
    tokenizer, ids, words = tokenize_sample_text(tokenizer_type)
    config = replace(CONFIG, seq_len=128, mask_prob=0.15, masking=masking, frame_rows=False, epochs=4)
    batch = concatenate_batches(get_dataloader(write_shard("a.bin", ids), tokenizer, config))
    starts = {tuple(ids[start : start + 128]): start for start in range(0, len(ids), 128)}
    is_masked = torch.zeros_like(batch["input_ids"], dtype=torch.bool).scatter(
        1, batch["positions"], batch["labels"] >= 0
    )
    span_lengths = []
    for sequence, flags in zip(restore_masked_tokens(batch).tolist(), is_masked.tolist(), strict=True):
        pairs = list(zip(words[starts[tuple(sequence)] :], sequence, flags, strict=False))
        for _, group in groupby(pairs, key=lambda pair: pair[0]):  # the tokenizer's own words are the oracle
            _, word, word_flags = zip(*group, strict=True)
            assert len(set(word_flags)) == 1 or not tokenizer.decode(list(word)).strip().isalpha()
        span_lengths += [
            len({word for word, _, _ in group}) for flag, group in groupby(pairs, key=lambda p: p[2]) if flag
        ]
    assert is_masked.sum() / (restore_masked_tokens(batch) > 4).sum() == pytest.approx(0.15, abs=0.004)
    assert (1.0 < np.mean(span_lengths) < 1.5) if masking == "word" else (2.0 < np.mean(span_lengths) < 4.0)


def test_word_masking_covers_combining_marks():
    words = ["किताबें", "फूलों", "हिंदी", "स्कूल"]
    tokenizer = train_tokenizer([" ".join(words)] * 2, 272, "bpe")  # too small for whole words
    word_ids = [tokenizer.encode(f" {word}", add_special_tokens=False).ids for word in words]
    sequence = [index for ids in word_ids * 4 for index in ids]
    config = replace(CONFIG, seq_len=len(sequence), masking="word", frame_rows=False)
    batch = concatenate_batches(get_dataloader(write_shard("a.bin", sequence * 40), tokenizer, config))
    is_masked = torch.zeros_like(batch["input_ids"]).scatter(1, batch["positions"], (batch["labels"] >= 0).long())
    by_word = is_masked.split(list(map(len, word_ids * 4)), dim=1)
    assert min(map(len, word_ids)) > 1 and is_masked.any()
    assert all(flags.amin(1).equal(flags.amax(1)) for flags in by_word)


def test_document_ids_are_computed_before_masking(tokenizer):
    shard = write_shard("a.bin", [9, 9, 3, 8, 3, 7, 7, 7] * 4)
    batch = concatenate_batches(
        get_dataloader(shard, tokenizer, replace(CONFIG, seq_len=8, document_attention=True, mask_prob=1))
    )
    assert batch["document_ids"].tolist() == [[0, 0, 0, 1, 1, 2, 2, 2]] * 4
