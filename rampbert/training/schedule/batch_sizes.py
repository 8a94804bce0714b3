"""The batch size of every step of a run, for a budget of sequences, tokens or steps."""

import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rampbert.config import TrainConfig
from rampbert.config.schema import UNBOUNDED_SEQUENCE_COUNT
from rampbert.data.mixing import TrainData, count_sequences, describe_mixture, to_mixture
from rampbert.utils.errors import UserError

POINT_SCHEDULE_RESOLUTION = 4096  # `train.batch_schedule` is evaluated at about this many fractions of the budget


@dataclass(frozen=True)
class BatchSizes:
    """Run-length encoded: `counts[i]` steps of `sizes[i]` sequences, so memory does not grow with the run."""

    sizes: NDArray[np.int64]
    counts: NDArray[np.int64]
    is_adaptive: bool = False  # if so, these are the steps of a batch size that never grows

    @property
    def step_count(self) -> int:
        return int(self.counts.sum())

    @property
    def sequence_count(self) -> int:
        return int(self.sizes @ self.counts)

    def truncate(self, step_count: int) -> "BatchSizes":
        """The first `step_count` steps."""
        return replace(self, counts=np.diff(np.minimum(np.cumsum(self.counts), step_count), prepend=0))

    def get_size_at(self, budget_fraction: float) -> int:
        """The size of the step that starts once this fraction of the sequences has been consumed."""
        sequence_index = min(int(budget_fraction * self.sequence_count), self.sequence_count - 1)
        return int(self.sizes[np.searchsorted(np.cumsum(self.sizes * self.counts), sequence_index, side="right")])

    def list_sizes(self, config: TrainConfig) -> NDArray[np.int64]:
        """Every size that a step can have."""
        if self.is_adaptive:
            return np.arange(config.micro_batch_size, config.max_batch_size + 1, config.micro_batch_size)
        return np.unique(self.sizes[self.counts > 0])

    def to_array(self) -> NDArray[np.int64]:
        return np.repeat(self.sizes, self.counts)


def get_batch_size_schedule(train_config: TrainConfig, train_files: TrainData) -> NDArray[np.int64]:
    """The number of sequences in each optimizer step, with shape [steps]. Each is a multiple of `micro_batch_size`."""
    batch_sizes = plan_batch_sizes(replace(train_config), train_files)
    if is_unbounded(batch_sizes):
        raise UserError(
            "with train.max_minutes alone the steps are not known in advance; use train.batch_schedule, or add a "
            "budget in epochs, steps or tokens"
        )
    if batch_sizes.is_adaptive:
        raise UserError("with train.batch_size_anneal_shape=adaptive the steps are not known in advance")
    return batch_sizes.to_array()


type BatchSizeFunction = Callable[[TrainConfig, TrainData], Any]


def plan_batch_sizes(
    config: TrainConfig, train_files: TrainData, custom_function: BatchSizeFunction | None = None
) -> BatchSizes:
    """The batch sizes of the smallest budget, or those that a replacement of `get_batch_size_schedule` returns."""
    if custom_function not in (None, get_batch_size_schedule):
        sizes = np.asarray(custom_function(replace(config), train_files))
        if sizes.ndim != 1 or not sizes.size or (sizes < 1).any() or (sizes % config.micro_batch_size).any():
            raise UserError(
                "get_batch_size_schedule must return one size for each step, each a positive multiple of "
                f"train.micro_batch_size ({config.micro_batch_size})"
            )
        starts = np.flatnonzero(np.diff(sizes, prepend=0))
        return BatchSizes(sizes[starts].astype(np.int64), np.diff(starts, append=len(sizes)))

    mixture = to_mixture(train_files)
    dataset_size = sum(count_sequences(mixture, config).values())
    budget = config.get_sequence_budget(dataset_size)
    if config.max_steps:  # shrink the budget until the complete warmup fits in that many steps
        budget = bisect_left(range(budget), config.max_steps, key=lambda n: compute_batch_sizes(config, n).step_count)
    batch_sizes = compute_batch_sizes(config, budget)
    if not batch_sizes.step_count:
        raise UserError(
            f"too little data or budget for one step: {describe_mixture(mixture)} has {dataset_size:,} sequences of "
            f"{config.seq_len} tokens, the budget allows {budget:,}, and train.max_batch_size is "
            f"{config.max_batch_size}"
        )
    return batch_sizes.truncate(config.max_steps) if config.max_steps else batch_sizes


def is_unbounded(batch_sizes: BatchSizes) -> bool:
    """Whether only `train.max_minutes` ends the run."""
    return batch_sizes.sequence_count > UNBOUNDED_SEQUENCE_COUNT // 2


def compute_batch_sizes(config: TrainConfig, sequence_budget: int) -> BatchSizes:
    """A warmup from `micro_batch_size` to `max_batch_size`, then as many steps of that size as fit."""
    if config.batch_schedule:
        return _interpolate_points(config, sequence_budget)
    has_warmup = config.anneal_batch_size and config.batch_size_anneal_frac > 0
    match config.batch_size_anneal_shape:
        case "geometric" if has_warmup:
            return _warm_up_geometrically(config, sequence_budget)
        case "adaptive" if has_warmup:
            unit = config.micro_batch_size
            return BatchSizes(np.array([unit]), np.array([sequence_budget // unit]), is_adaptive=True)
    return _warm_up_linearly(config, sequence_budget)


def _warm_up_linearly(config: TrainConfig, sequence_budget: int) -> BatchSizes:
    """The size grows by equal amounts in equal numbers of steps."""
    min_size, max_size = config.micro_batch_size, config.max_batch_size
    warmup_fraction = Fraction(str(config.batch_size_anneal_frac)) if config.anneal_batch_size else 0
    warmup_steps = math.floor(sequence_budget * warmup_fraction / ((max_size + min_size) // 2))

    # Warmup step i has round(1 + i × (max_multiple - 1) / (warmup_steps - 1)) micro-batches. This solves that for the
    # number of steps with at most k of them, in integers, so that halves are exact and round to even.
    max_multiple, last_index = max_size // min_size, max(1, warmup_steps - 1)
    cumulative = [((2 * k - 1) * last_index - k % 2) // (2 * (max_multiple - 1)) + 1 for k in range(1, max_multiple)]
    counts = np.diff(np.minimum([0, *cumulative, warmup_steps], warmup_steps))
    sizes = np.arange(1, max_multiple + 1) * min_size

    remaining = sequence_budget - (np.cumsum(sizes * counts) - sizes * counts)
    counts = np.clip(remaining // sizes, 0, counts)  # where rounding exceeds the budget, the last steps are dropped
    counts[-1] += (sequence_budget - sizes @ counts) // max_size
    return BatchSizes(sizes, counts)


def _warm_up_geometrically(config: TrainConfig, sequence_budget: int) -> BatchSizes:
    """The size grows by equal factors in equal numbers of sequences, rounded to a multiple of micro-batches."""
    unit, max_multiple = config.micro_batch_size, config.max_batch_size // config.micro_batch_size
    counts, remaining = [], sequence_budget // unit  # in micro-batches
    warmup_length = remaining * config.batch_size_anneal_frac
    # From the end, so that what is too little for a step of one size goes to the smaller ones, and none is dropped.
    for multiple in range(max_multiple, 1, -1):
        start = math.ceil(warmup_length * math.log(multiple - 0.5, max_multiple))
        counts.append(max(0, remaining - start) // multiple)
        remaining -= counts[-1] * multiple
    return BatchSizes(np.arange(1, max_multiple + 1) * unit, np.array([remaining, *reversed(counts)]))


def _interpolate_points(config: TrainConfig, sequence_budget: int) -> BatchSizes:
    """Each step has the size that `batch_schedule` gives at its start. The last step takes the remainder."""
    fractions, point_sizes = np.transpose(config.batch_schedule)
    unit = config.micro_batch_size
    runs, consumed, total = [(0, 0)], 0, sequence_budget - sequence_budget % unit
    while consumed < total:
        size = max(1, round(float(np.interp(consumed / total, fractions, point_sizes)) / unit)) * unit
        size = min(size, total - consumed)
        step_count = max(1, min(total // POINT_SCHEDULE_RESOLUTION, total - consumed) // size)
        runs.append((size, step_count))
        consumed += size * step_count
    return BatchSizes(*np.array(runs).T)
