"""A stateless, counter-based RNG: each value is a hash of the seed and its indices, which allows random access."""

import math
from enum import IntEnum

import numpy as np
from numpy.typing import ArrayLike, NDArray

type Keys = NDArray[np.uint64]
_GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)


class RngStream(IntEnum):
    """Identifies the independent random streams derived from one seed."""

    ORDER = 1
    MASK = 2
    VALIDATION = 3
    DROPOUT = 4


def fold_in(keys: ArrayLike, *values: ArrayLike) -> Keys:
    """Hash `values` into `keys`, with broadcasting. `fold_in(key, i)` is output i of SplitMix64 seeded with `key`."""
    state = np.atleast_1d(np.asarray(keys, np.uint64))
    for value in values:
        state = state + (np.atleast_1d(np.asarray(value, np.uint64)) + 1) * _GOLDEN_GAMMA
        state ^= state >> 30
        state *= np.uint64(0xBF58476D1CE4E5B9)
        state ^= state >> 27
        state *= np.uint64(0x94D049BB133111EB)
        state ^= state >> 31
    return state


def sample_uniform(keys: Keys) -> NDArray[np.float64]:
    """Map each key to a float in [0, 1)."""
    return (keys >> 11) * 2.0**-53


def permute(indices: ArrayLike, size: int, keys: ArrayLike) -> NDArray[np.int64]:
    """Map `indices` [n] through the permutation of range(size) that `keys` ([n] or scalar) selects, in O(n) memory.

    A Feistel network permutes the smallest square of at least `size` elements; cycle walking reapplies it to results
    that are out of range.
    """
    side = np.uint64(math.isqrt(size - 1) + 1)
    result = np.array(indices, np.uint64, ndmin=1)
    round_keys = np.broadcast_to(fold_in(keys, np.arange(6)[:, None]), (6, len(result)))
    pending = np.arange(len(result))
    while len(pending):
        left, right = np.divmod(result[pending], side)
        for round_key in round_keys[:, pending]:
            left, right = right, (left + (fold_in(round_key, right) >> 1)) % side
        result[pending] = left * side + right
        pending = pending[result[pending] >= size]
    return result.astype(np.int64)
