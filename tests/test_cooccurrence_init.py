from collections import Counter

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import (
    ANIMAL_HABITATS,
    assert_same_run,
    create_small_model,
    get_metric_values,
    load_weights,
    train_until,
    write_shard,
)
from hypothesis import given
from hypothesis import strategies as st

import rampbert
from rampbert.data.dataloader import EvalDataset
from rampbert.data.mixing import to_mixture
from rampbert.kernels.attention import attention
from rampbert.model import attention_init, cooccurrence_init
from rampbert.model.attention_init import regress_on_neighbours
from rampbert.model.cooccurrence_init import (
    CONTEXT_OFFSETS,
    compute_token_vectors,
    count_cooccurrences,
    init_from_cooccurrence,
)
from rampbert.model.encoder import Block


@pytest.fixture
def create_initialized_model(make_tiny_config, prepared_directory, tokenizer):
    def create_model(data=prepared_directory, **overrides):
        model = create_small_model(vocab_size=tokenizer.get_vocab_size(), **overrides)
        init_from_cooccurrence(model, to_mixture(data), tokenizer, make_tiny_config().train)
        return model

    return create_model


@given(st.integers(0, 99), st.integers(3, 9), st.integers(2, 12))
def test_cooccurrence_counts_match_naive_loop(seed, seq_len, max_contexts):
    batch = np.random.default_rng(seed).integers(10, size=(6, seq_len), dtype=np.int32)
    token_counts = np.bincount(batch.ravel(), minlength=10)
    by_frequency, context_count = sorted(range(10), key=lambda token: -token_counts[token]), min(max_contexts, 10)
    expected = Counter(
        (sequence[i], index * context_count + min(by_frequency.index(sequence[i + offset]), context_count - 1))
        for sequence in batch.tolist()
        for i in range(seq_len)
        for index, offset in enumerate(CONTEXT_OFFSETS)
        if 0 <= i + offset < seq_len
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cooccurrence_init, "MAX_CONTEXTS", max_contexts)
        counts = count_cooccurrences([batch[:2], batch[2:]], torch.from_numpy(token_counts))
    assert {(token, column): counts[token, column] for token, column in counts.nonzero().tolist()} == expected


def test_token_vectors_are_invariant_to_svd_signs(monkeypatch):
    counts, svd_lowrank = torch.rand(30, 40), torch.svd_lowrank

    def svd_with_flipped_signs(*arguments, **options):
        left, values, right = svd_lowrank(*arguments, **options)
        signs = (-1) ** torch.arange(len(values))
        return left * signs, values, right * signs

    torch.manual_seed(0)
    expected = compute_token_vectors(counts.clone(), 8)
    monkeypatch.setattr(torch, "svd_lowrank", svd_with_flipped_signs)
    torch.manual_seed(0)
    torch.testing.assert_close(compute_token_vectors(counts, 8), expected)


@pytest.mark.parametrize("arch", ["modern", "classic"])
def test_words_with_similar_contexts_get_similar_embeddings(create_initialized_model, tokenizer, arch):
    vectors = F.normalize(create_initialized_model(arch=arch, d_model=32).embeddings.tokens.weight)
    verbs, others = ["sleeps", "hides", "eats", "waits"], ["old", "quick", "the", *ANIMAL_HABITATS.values()]
    verbs, others = (
        vectors[[tokenizer.encode(word, add_special_tokens=False).ids[0] for word in words]]
        for words in (verbs, others)
    )
    assert (verbs @ verbs.T).min() > (verbs @ others.T).max()


@pytest.mark.parametrize("theta", [100, 10_000])
def test_heads_initially_attend_to_neighbouring_positions(create_initialized_model, theta):
    model, seq_len = create_initialized_model(d_model=128, n_heads=4, rope_theta=theta), 32
    ids = torch.randint(5, 160, (8, seq_len))
    qkv = model.blocks[0].attention.qkv(model.embeddings(ids, None)).unflatten(-1, (3, 4, -1))
    qkv[:, :, 2] = torch.eye(seq_len)[:, None]  # one-hot values put the attention weights in the output
    weights = attention(qkv, model.compute_rope_tables(ids)[0])[:, 16].mean(0)
    assert (weights.argmax(1) - 16).tolist() == [1, -1, 2, -2]


def test_regression_factors_match_covariances_of_gathered_vectors(monkeypatch):
    monkeypatch.setattr(attention_init, "RIDGE", 0)
    sequences, vectors = torch.randint(3, (500, 12)).cumsum(1) % 20, torch.randn(20, 6)
    probabilities = torch.bincount(sequences.flatten()) / sequences.numel()
    vectors -= probabilities @ vectors
    inverse = vectors[sequences.flatten()].T.cov(correction=0).inverse()
    for offset, (left, right) in zip(
        [1, -1, 2, -2], regress_on_neighbours(vectors, probabilities, sequences), strict=True
    ):
        indices = torch.arange(max(0, -offset), 12 - max(0, offset))
        tokens, neighbours = (vectors[sequences[:, indices + shift].flatten()] for shift in (0, offset))
        torch.testing.assert_close(
            left @ right, inverse @ tokens.T @ neighbours @ inverse / len(tokens), atol=1e-3, rtol=0
        )


def test_untrained_model_predicts_masked_tokens_better_than_their_frequency(
    create_initialized_model, make_tiny_config, prepared_directory, tokenizer
):
    model = create_initialized_model(d_model=64, n_heads=4, rope_theta=100)
    batch = next(EvalDataset(prepared_directory, tokenizer, make_tiny_config().train, "val", 256).iterate_batches(256))
    is_masked = batch["input_ids"].gather(1, batch["positions"]) == tokenizer.token_to_id("[MASK]")
    labels = batch["labels"].where(is_masked, -100)
    unigram_loss = F.cross_entropy(model.head.bias.expand(labels.numel(), -1), labels.flatten())
    assert model(**batch | {"labels": labels}) < unigram_loss - 0.5


def test_single_token_corpus_with_d_model_above_vocab_size(create_initialized_model):
    model = create_initialized_model(write_shard("same.bin", [7] * 64), d_model=256)
    assert all(parameter.isfinite().all() for parameter in model.parameters())
    assert model.head.bias.argmax() == 7


def test_initialization_lowers_loss_and_resumes_bitwise(make_tiny_config):
    settings = {"train__head_start": True, "train__max_steps": 30}
    run, baseline = rampbert.train(make_tiny_config(**settings)), rampbert.train(make_tiny_config(train__max_steps=30))
    assert get_metric_values(run.metrics, "val_loss")[-1] < get_metric_values(baseline.metrics, "val_loss")[-1] - 0.3
    train_until(make_tiny_config(**settings, run__dir="interrupted"), 5)
    assert_same_run(rampbert.train(make_tiny_config(**settings, run__dir="interrupted")).dir, run.dir)


def test_pretrained_weights_are_not_reinitialized(make_tiny_config):
    pretrained = rampbert.train(make_tiny_config())
    frozen = {"train__head_start": True, "train__max_lr": 1e-12}
    for run in (
        rampbert.train(make_tiny_config(**frozen, model__init_from=pretrained.dir)),
        rampbert.train(make_tiny_config(**frozen), model=pretrained.model),
    ):
        torch.testing.assert_close(load_weights(run.dir), load_weights(pretrained.dir))


def test_custom_block_without_attention_trains(make_tiny_config):
    class NoAttention(torch.nn.Linear):
        def forward(self, x, rope, key_mask, document_ids, keep):
            return rampbert.model.encoder.gather_positions(super().forward(x), keep)

    class CustomBlock(Block):
        def __init__(self, config, layer):
            super().__init__(config, layer)
            self.attention = NoAttention(config.d_model, config.d_model)

    model = type("Model", (rampbert.BERT,), {"block_class": CustomBlock})
    assert rampbert.train(make_tiny_config(train__head_start=True), model=model).finished


def test_large_corpus_is_sampled_evenly(create_initialized_model, monkeypatch):
    monkeypatch.setattr(cooccurrence_init, "SAMPLE_TOKEN_COUNT", 20 * 16)
    monkeypatch.setattr(cooccurrence_init, "SEQUENCES_PER_READ", 2)
    bias = create_initialized_model(write_shard("segments.bin", np.repeat(np.arange(10, 20), 50 * 16))).head.bias
    # Each segment contributes two sequences of 14 tokens between [CLS] and [SEP]. Add-one smoothing makes that 29.
    torch.testing.assert_close((bias[10:20] - bias[20]).exp(), torch.full((10,), 29.0))
