"""`train.head_start`: co-occurrence initialization, which supplies what a run otherwise learns in its first steps.

The token embeddings come from a factorization of co-occurrence counts, which takes seconds. The output bias starts at
the log unigram frequency. With RoPE, attention starts by predicting each token from its neighbours (attention_init.py).

In the shapes below, V is the vocabulary size and D `d_model`.
"""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
import torch.nn.functional as F
from tokenizers import Tokenizer
from torch import Tensor

from rampbert.config import TrainConfig
from rampbert.data.datasets import BERTDataset, IntArray
from rampbert.data.mixing import Mixture
from rampbert.model.attention_init import init_attention
from rampbert.model.encoder import BERT

SAMPLE_TOKEN_COUNT = 2**25
SEQUENCES_PER_READ = 256
CONTEXT_OFFSETS = (-2, -1, 1, 2)
MAX_CONTEXTS = 1024  # each of the most frequent tokens is its own context, and all others share the last one
MAX_MATRIX_ELEMENTS = 2**26  # bounds the count matrix: a large vocabulary gets fewer contexts
EMBEDDING_NORM = 1.6
REGRESSION_TOKEN_COUNT = 2**21


@torch.no_grad()
def init_from_cooccurrence(model: BERT, mix: Mixture, tokenizer: Tokenizer, config: TrainConfig) -> None:
    """Initialize the token embeddings, the output bias and, with RoPE, attention and the head, in place.

    Each dataset contributes to the sample in proportion to its mixture weight, up to its size.
    """
    batches: list[IntArray] = []
    total_weight = sum(source.weight for source in mix.values())
    for source in mix.values():
        dataset = BERTDataset(
            source.train_path, tokenizer, config.seq_len, config.max_train_seqs, frame_rows=config.frame_rows
        )
        batches += _sample_sequences(dataset, SAMPLE_TOKEN_COUNT * source.weight / total_weight)
    embeddings = model.embeddings.tokens.weight
    token_counts = torch.tensor(sum(np.bincount(batch.ravel(), minlength=len(embeddings)) for batch in batches))
    vectors = compute_token_vectors(count_cooccurrences(batches, token_counts), model.config.d_model)

    # A token that is not in the sample, such as [MASK], keeps its random direction.
    embeddings.copy_(EMBEDDING_NORM * F.normalize(vectors.where(token_counts[:, None] > 0, embeddings)))
    model.head.bias.copy_(((token_counts + 1) / (token_counts + 1.0).mean()).log())
    if model.config.spec.use_rope:
        stride = -(-int(token_counts.sum()) // REGRESSION_TOKEN_COUNT)
        init_attention(model, torch.from_numpy(np.concatenate([batch[::stride] for batch in batches])).long())


def count_cooccurrences(batches: list[IntArray], token_counts: Tensor) -> Tensor:
    """Count how often each context occurs at each of CONTEXT_OFFSETS from each token, as [V, offsets × contexts].

    Args:
        batches: token ids, each [sequences, seq_len].
        token_counts: [V], the unigram counts. A token's context is its frequency rank, clamped to the last context.
    """
    vocab_size, offset_count = len(token_counts), len(CONTEXT_OFFSETS)
    context_count = max(2, min(MAX_CONTEXTS, vocab_size, MAX_MATRIX_ELEMENTS // (vocab_size * offset_count)))
    context_ids = token_counts.argsort(descending=True, stable=True).argsort().clamp(max=context_count - 1).int()
    context_batches = [context_ids.numpy()[batch] for batch in batches]

    def count_at_offset(offset: int) -> Tensor:
        counts = torch.zeros(vocab_size * context_count, dtype=torch.int32)
        for batch, contexts in zip(batches, context_batches, strict=True):
            start, stop = max(0, -offset), batch.shape[1] - max(0, offset)
            flat_indices = batch[:, start:stop] * context_count + contexts[:, start + offset : stop + offset]
            counts.index_add_(0, torch.from_numpy(flat_indices.ravel()), counts.new_ones(1).expand(flat_indices.size))
        return counts.view(vocab_size, -1)

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        return torch.cat(list(pool.map(count_at_offset, CONTEXT_OFFSETS)), 1).float()


def compute_token_vectors(counts: Tensor, d_model: int) -> Tensor:
    """Factorize `counts` [V, columns] into token vectors [V, D] by correspondence analysis. Overwrites `counts`.

    That is a truncated SVD of the standardized residuals from independence. It is applied to the square roots of the
    counts, which stabilizes their variance.
    """
    matrix = counts.sqrt_()
    total = matrix.sum()
    row_scale, column_scale = (matrix.sum(1) + 1).sqrt(), (matrix.sum(0) + 1).sqrt()
    matrix.div_(row_scale[:, None]).div_(column_scale).addr_(row_scale, column_scale / -total)
    left, singular_values, right = torch.svd_lowrank(matrix, q=min(d_model + 16, *matrix.shape))
    vectors = left[:, :d_model] * singular_values[:d_model].sqrt()

    # A random rotation spreads the leading components over all channels. Deriving it from `right` also cancels the
    # SVD's arbitrary signs, which rounding could change between machines or ranks.
    u, _, vh = torch.linalg.svd(right[:, :d_model].T @ torch.randn(len(right), d_model), full_matrices=False)
    return (vectors - vectors.mean(0)) @ u @ vh


def _sample_sequences(dataset: BERTDataset, token_count: float) -> Iterator[IntArray]:
    """Yield batches totalling about `token_count` tokens, from evenly spaced contiguous ranges to limit disk seeks."""
    count = int(np.clip(token_count // dataset.seq_len, 1, len(dataset)))
    sample_indices = np.arange(count)
    skipped = (sample_indices - sample_indices % SEQUENCES_PER_READ) * ((len(dataset) - count) / count)
    for indices in np.array_split(sample_indices + skipped.astype(np.int64), 32):
        yield dataset.read_sequences(indices).astype(np.int32)
