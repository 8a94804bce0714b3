"""Remove from evaluation data the documents that a model was trained on."""

import hashlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rampbert.data.shard_formats import Shard

BLOCK_TOKENS = 1 << 22
type Block = tuple[NDArray[Any], NDArray[np.int64]]  # token ids, and the boundaries of their documents


def remove_training_documents(
    shards: list[Shard], train_shards: list[Shard], separator_id: int
) -> tuple[NDArray[Any], int]:
    """Return the token ids of the documents of `shards` that are in no training shard, and the number of others."""
    # The training data may be large, so a vectorized checksum prefilters the documents to hash.
    checksums = np.unique(np.concatenate([_compute_checksums(block) for block in _read_blocks(shards, separator_id)]))
    train_hashes = set()
    for ids, boundaries in _read_blocks(train_shards, separator_id):
        for index in np.flatnonzero(np.isin(_compute_checksums((ids, boundaries)), checksums)):
            train_hashes.add(_hash_document(ids[boundaries[index] : boundaries[index + 1]]))

    kept_ids, removed_count = [], 0
    for ids, boundaries in _read_blocks(shards, separator_id):
        is_new = [_hash_document(document) not in train_hashes for document in np.split(ids, boundaries[1:-1])]
        kept_ids.append(ids[np.repeat(is_new, np.diff(boundaries))])
        removed_count += is_new.count(False)
    return np.concatenate(kept_ids), removed_count


def _read_blocks(shards: list[Shard], separator_id: int) -> Iterator[Block]:
    """Yield blocks of complete documents. A document longer than BLOCK_TOKENS counts as several."""
    for shard in shards:
        start = 0
        while start < shard.token_count:
            ids = shard.read(start, BLOCK_TOKENS)
            ends = np.flatnonzero(ids == separator_id) + 1
            boundaries = np.concatenate([[0], ends if len(ends) else [len(ids)]])
            yield ids[: boundaries[-1]], boundaries
            start += int(boundaries[-1])


def _compute_checksums(block: Block) -> NDArray[np.int64]:
    ids, boundaries = block
    return np.add.reduceat(ids, boundaries[:-1], dtype=np.int64) * BLOCK_TOKENS + np.diff(boundaries)


def _hash_document(ids: NDArray[Any]) -> bytes:
    return hashlib.sha1(ids.astype("<u4").tobytes()).digest()
