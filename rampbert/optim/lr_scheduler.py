"""The learning-rate schedule: warmup, an optional stable phase, and decay, counted in micro-batches."""

import math
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from rampbert.config import TrainConfig
from rampbert.utils.errors import UserError

BRANCH_WARMUP_FRACTION = 0.1  # of the budget that remains at the branch


def compute_learning_rate(config: TrainConfig, micro_batch_index: ArrayLike, total: int) -> NDArray[np.float64]:
    """torch's two-phase OneCycleLR over `total` micro-batches. Finite for every `total`, and constant past the end."""
    index = np.minimum(np.asarray(micro_batch_index, np.float64), total - 1)
    initial_lr = config.max_lr / config.start_div_factor
    final_lr = config.max_lr if config.anneal_strategy == "constant" else initial_lr / config.end_div_factor
    if total == 1:
        return np.full_like(index, config.max_lr)  # at the final rate, a one-step run would learn nothing

    def interpolate(start: float, end: float, offset: NDArray[np.float64], length: float) -> NDArray[np.float64]:
        fraction = offset / length if length > 0 else np.ones_like(offset)
        fraction = (1 - np.cos(np.pi * fraction)) / 2 if config.anneal_strategy == "cosine" else fraction
        return start * (1 - fraction) + end * fraction

    warmup_end = config.pct_start * total - 1
    decay_start = warmup_end + config.pct_hold * total
    warmup_lr = interpolate(initial_lr, config.max_lr, index, warmup_end)
    decay_lr = interpolate(config.max_lr, final_lr, index - decay_start, total - 1 - decay_start)
    return np.where(index <= warmup_end, warmup_lr, np.where(index <= decay_start, config.max_lr, decay_lr))


class OneCycleScheduler(LRScheduler):
    """`compute_learning_rate` as a torch scheduler over `total` micro-batches: call `step()` after each one."""

    def __init__(self, optimizer: Optimizer, config: TrainConfig, total: int | None = None) -> None:
        self.config, self.total = config, total or int(config.total_microbatches or 0)
        if not self.total:
            raise UserError("set train.total_microbatches first: it is sum(batch size schedule) // micro_batch_size")
        super().__init__(optimizer)

    def get_lr(self) -> list[Any]:
        learning_rate = float(compute_learning_rate(self.config, self.last_epoch, self.total))
        return [learning_rate * group.get("lr_scale", 1) for group in self.optimizer.param_groups]

    def get_last_lr(self) -> list[Any]:
        return [group["lr"] for group in self.optimizer.param_groups]

    def step(self, epoch: int | None = None) -> None:
        """Advance by one micro-batch, or to index `epoch`. The base class would warn when ahead of the optimizer."""
        self.last_epoch = self.last_epoch + 1 if epoch is None else epoch
        for group, learning_rate in zip(self.optimizer.param_groups, self.get_lr(), strict=True):
            group["lr"] = learning_rate

    def state_dict(self) -> dict[str, Any]:
        return {"last_epoch": self.last_epoch}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.step(state_dict["last_epoch"])


def compute_lr_batch_factor(config: TrainConfig, batch_size: int) -> float:
    return (batch_size / config.micro_batch_size) ** config.lr_batch_exponent


def compute_branch_lr_limit(config: TrainConfig, fraction: float, start_fraction: float, start_level: float) -> float:
    """A branch warms up again from its parent's decayed rate, `start_level` × `max_lr`. Fractions are of the budget."""
    progress = (fraction - start_fraction) / ((1 - start_fraction) * BRANCH_WARMUP_FRACTION)
    return config.max_lr * (start_level + (1 - start_level) * progress) if progress < 1 else math.inf


@contextmanager
def scale_learning_rates(optimizer: Optimizer, factor: float) -> Iterator[None]:
    learning_rates = [group["lr"] for group in optimizer.param_groups]
    for group in optimizer.param_groups:
        group["lr"] = group["lr"] * factor
    try:
        yield
    finally:  # many torch schedulers compute a learning rate from the previous one
        for group, learning_rate in zip(optimizer.param_groups, learning_rates, strict=True):
            group["lr"] = learning_rate


def scale_for_batch_size(optimizer: Optimizer, config: TrainConfig, batch_size: int) -> AbstractContextManager[None]:
    """Apply `lr_batch_exponent` and `b2_half_life_tokens` to a step of `batch_size` sequences."""
    for group in optimizer.param_groups:
        if config.b2_half_life_tokens and "betas" in group:
            group["betas"] = group["betas"][0], 0.5 ** (batch_size * config.seq_len / config.b2_half_life_tokens)
    return scale_learning_rates(optimizer, compute_lr_batch_factor(config, batch_size))


def advance_scheduler(scheduler: LRScheduler, micro_batch_index: int) -> float:
    """Step any torch scheduler up to that micro-batch, and return its first parameter group's learning rate."""
    if isinstance(scheduler, OneCycleScheduler):
        scheduler.step(micro_batch_index)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")  # it counts micro-batches
        while scheduler.last_epoch < micro_batch_index:
            scheduler.step()
    return float(scheduler.optimizer.param_groups[0]["lr"])
