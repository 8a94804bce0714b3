"""BERT's 80/10/10 masking. The result for a sequence depends only on its tokens and its RNG key."""

import math
import unicodedata
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from tokenizers import Tokenizer

from rampbert.config import TrainConfig
from rampbert.data.datasets import IntArray
from rampbert.data.rng import Keys, fold_in, sample_uniform
from rampbert.data.tokenizer import SpecialIds, get_vocab_size

IGNORE_INDEX = -100
type Batch = dict[str, torch.Tensor]
type BoolArray = NDArray[np.bool_]


def get_max_predictions_per_seq(config: TrainConfig) -> int:
    """Return the upper bound on the masked tokens of one sequence."""
    max_mask_prob = max(config.mask_prob, config.final_mask_prob or 0)
    return max(1, math.ceil(round(max_mask_prob * (config.seq_len - 2 * config.frame_rows), 9)))


def get_mask_probability(config: TrainConfig, budget_fraction: Any) -> Any:
    """Interpolate linearly from `mask_prob` to `final_mask_prob`. `budget_fraction` is a float or an array."""
    return config.mask_prob + ((config.final_mask_prob or config.mask_prob) - config.mask_prob) * budget_fraction


def create_random_batch(config: TrainConfig, vocab_size: int, batch_size: int) -> Batch:
    """A batch of random token ids with the keys and shapes of a real one, for measuring time and memory."""
    shape, max_predictions = (batch_size, config.seq_len), get_max_predictions_per_seq(config)
    batch = {
        "input_ids": torch.randint(vocab_size, shape),
        "positions": torch.rand(shape).argsort()[:, :max_predictions].contiguous(),
        "labels": torch.randint(vocab_size, (batch_size, max_predictions)),
    }
    if config.document_attention:
        batch["document_ids"] = (torch.rand(shape) < 0.01).cumsum(1, dtype=torch.int32)
    return batch


class Masker:
    """Masks tokens, whole words or spans of words, as `config.masking` selects. Special tokens are never masked."""

    def __init__(self, tokenizer: Tokenizer, config: TrainConfig) -> None:
        self.config, self.special_ids = config, SpecialIds.from_tokenizer(tokenizer)
        self.max_predictions = get_max_predictions_per_seq(config)
        self.is_maskable = ~np.isin(np.arange(get_vocab_size(tokenizer)), list(self.special_ids.all_special_ids))
        self.maskable_ids = np.flatnonzero(self.is_maskable)
        if config.masking != "token":
            self.joins_previous, self.joins_next = _build_word_join_tables(tokenizer, len(self.is_maskable))

    def __call__(self, sequences: IntArray, keys: Keys, budget_fraction: Any = 0.0) -> Batch:
        """Mask `sequences` [batch, seq_len] with the RNG `keys` [batch]. See `get_dataloader` for the result.

        `positions` and `labels` are padded to [batch, max_predictions], so that shapes are static.
        """
        count_key, order_key, action_key, replacement_key, span_key = fold_in(keys, np.arange(5)[:, None])[..., None]
        is_maskable = self.is_maskable[sequences]
        # Stochastic rounding keeps the mask probability exact in expectation, even for short sequences.
        mask_probs = np.reshape(get_mask_probability(self.config, budget_fraction), (-1, 1))
        mask_counts = (mask_probs * is_maskable.sum(1, keepdims=True) + sample_uniform(count_key)).astype(np.int64)
        if self.config.masking == "token":
            positions = group_ids = _shuffle_indices(is_maskable, order_key)[:, : self.max_predictions]
        else:
            group_ids = self._compute_group_ids(sequences, is_maskable, span_key)
            is_selected = _select_groups(group_ids, is_maskable, mask_counts, order_key)
            positions = np.argsort(~is_selected, kind="stable")[:, : self.max_predictions]
            group_ids, mask_counts = np.take_along_axis(group_ids, positions, 1), is_selected.sum(1, keepdims=True)
        is_predicted = np.arange(self.max_predictions) < mask_counts

        original_ids, input_ids = np.take_along_axis(sequences, positions, 1), sequences.copy()
        action = sample_uniform(fold_in(action_key, group_ids))  # a word or span is masked, replaced or kept as a unit
        random_ids = self.maskable_ids[fold_in(replacement_key, positions) % len(self.maskable_ids)]
        corrupted_ids = np.where(action < 0.8, self.special_ids.mask, random_ids)
        np.put_along_axis(input_ids, positions, np.where(is_predicted & (action < 0.9), corrupted_ids, original_ids), 1)
        labels = np.where(is_predicted, original_ids, IGNORE_INDEX)
        batch = {"input_ids": input_ids, "positions": positions, "labels": labels}
        if self.config.document_attention:
            is_separator = sequences == self.special_ids.sep
            is_separator[:, 0] &= not self.config.frame_rows  # GPT-2 uses one token as both [CLS] and [SEP]
            batch["document_ids"] = is_separator.cumsum(1, dtype=np.int32) - is_separator
        return {name: torch.from_numpy(np.ascontiguousarray(array)) for name, array in batch.items()}

    def _compute_group_ids(self, sequences: IntArray, is_maskable: BoolArray, key: Keys) -> IntArray:
        """Return [batch, seq_len]: the index, within its sequence, of each token's word or span."""
        is_joined = self.joins_next[sequences[:, :-1]] & self.joins_previous[sequences[:, 1:]]
        if self.config.masking == "span":
            is_joined |= sample_uniform(fold_in(key, np.arange(is_joined.shape[1]))) >= 1 / self.config.mean_span_words
        group_ids = np.zeros_like(sequences)
        group_ids[:, 1:] = np.cumsum(~(is_joined & is_maskable[:, :-1] & is_maskable[:, 1:]), 1)
        return group_ids


def _shuffle_indices(is_eligible: BoolArray, key: Keys) -> IntArray:
    """Return [batch, seq_len]: each sequence's eligible indices in random order, followed by the others."""
    # The index is packed into the low bits of each sort key, so a plain sort is an argsort without ties.
    indices = np.arange(is_eligible.shape[1], dtype=np.uint64)
    sort_keys = np.where(is_eligible, fold_in(key, indices) >> 33, 1 << 31) << 32 | indices
    return (np.sort(sort_keys) & 0xFFFFFFFF).astype(np.int64)


def _select_groups(group_ids: IntArray, is_maskable: BoolArray, token_budgets: IntArray, key: Keys) -> BoolArray:
    """Return [batch, seq_len]: true for the tokens of random complete groups, within `token_budgets` [batch, 1]."""
    flat_ids = group_ids + np.arange(0, group_ids.size, group_ids.shape[1])[:, None]
    sizes = np.bincount(flat_ids[is_maskable], minlength=group_ids.size).reshape(group_ids.shape)
    order = _shuffle_indices(sizes > 0, key)
    sizes = np.take_along_axis(sizes, order, 1)
    is_selected = np.zeros(group_ids.shape, bool)
    for _ in range(3):  # greedily add groups until one exceeds the budget, then fill the remainder with smaller ones
        is_candidate = ~is_selected & (sizes <= token_budgets)
        is_added = is_candidate & (np.cumsum(sizes * is_candidate, 1) <= token_budgets)
        is_selected, token_budgets = is_selected | is_added, token_budgets - (sizes * is_added).sum(1, keepdims=True)
    unshuffled = np.empty_like(is_selected)
    np.put_along_axis(unshuffled, order, is_selected, 1)
    return unshuffled.ravel()[flat_ids] & is_maskable


def _build_word_join_tables(tokenizer: Tokenizer, vocab_size: int) -> tuple[BoolArray, BoolArray]:
    """Return two [vocab_size] tables: whether a token can be in the same word as the previous token, and the next."""
    tokens = [tokenizer.id_to_token(token_id) or "" for token_id in range(vocab_size)]
    if prefix := getattr(tokenizer.model, "continuing_subword_prefix", None):
        return np.array([token.startswith(prefix) for token in tokens]), np.ones(vocab_size, bool)

    def is_word_char(char: str) -> bool:
        # Letters, marks and numbers; zero-width joiners; and U+FFFD, to which an incomplete UTF-8 sequence decodes.
        return bool(char) and (unicodedata.category(char)[0] in "LMN" or char in "\u200c\u200d\ufffd")

    texts = [tokenizer.decode([token_id]) for token_id in range(vocab_size)]
    joins_previous = [is_word_char(texts[i][:1]) and not token.startswith("▁") for i, token in enumerate(tokens)]
    return np.array(joins_previous), np.array([text in ("", " ") or is_word_char(text[-1]) for text in texts])
