"""Interleave datasets by weight. A stream position's dataset, and its index there, are computed in closed form."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from rampbert.config import DatasetConfig, TrainConfig
from rampbert.data.shards import find_shards
from rampbert.utils.paths import Paths, to_path_strings

type Mixture = dict[str, DatasetConfig]
type TrainData = Paths | Mapping[str, DatasetConfig]


def to_mixture(data: TrainData) -> Mixture:
    """Return `data` as a mixture. Plain paths become one dataset with an empty name."""
    return dict(data) if isinstance(data, Mapping) else {"": DatasetConfig(train_path=to_path_strings(data))}


def describe_mixture(mix: Mixture) -> str:
    """Return the training paths, for messages."""
    return ", ".join(path for entry in mix.values() for path in entry.train_path)


def count_sequences(mix: Mixture, config: TrainConfig) -> dict[str, int]:
    """Count the complete sequences of each dataset. A sequence never spans two shards."""
    shards_by_name = {name: find_shards(entry.train_path) for name, entry in mix.items()}
    counts = {
        name: sum(shard.token_count // config.seq_len for shard in shards) for name, shards in shards_by_name.items()
    }
    return {name: min(count, config.max_train_seqs or count) for name, count in counts.items()}


def count_samples_per_dataset(indices: NDArray[np.int64], weights: Sequence[float]) -> list[NDArray[np.int64]]:
    """Return one array per dataset, shaped like `indices`: how many examples before each index came from it.

    The first dataset takes its fraction of the indices at even intervals, the second its fraction of the rest, etc.
    """
    counts = []
    for index, weight in enumerate(weights[:-1]):
        counts.append(np.floor(indices * (weight / sum(weights[index:])) + 0.5).astype(np.int64))
        indices = indices - counts[-1]
    return [*counts, indices]
