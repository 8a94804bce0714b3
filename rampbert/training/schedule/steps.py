"""The steps of a run whose budget is a number of sequences, tokens or steps."""

import math
from bisect import bisect_left
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from torch import Tensor

from rampbert.config import TrainConfig
from rampbert.data.masking import get_mask_probability
from rampbert.optim.lr_scheduler import compute_learning_rate, compute_lr_batch_factor
from rampbert.training.schedule.adaptive import AdaptiveBatchSize
from rampbert.training.schedule.batch_sizes import BatchSizes
from rampbert.utils.errors import UserError


@dataclass(frozen=True)
class StepHyperparameters:
    """One optimizer step. `sequences` and `budget_fraction` are the run's totals at its end."""

    step: int  # from 1
    sequences: int
    budget_fraction: float
    batch_size: int
    lr: float
    mask_prob: float
    lr_index: int  # the micro-batch, of `total_microbatches`, whose learning rate the step uses

    @property
    def is_last(self) -> bool:
        return self.budget_fraction >= 1


class Schedule:
    """It owns the run's position. Every step is known in advance, unless the batch size is adaptive."""

    shared_budget_fraction: Tensor | None = None  # for loader workers, where the sequence index does not determine it

    def __init__(self, config: TrainConfig, batch_sizes: BatchSizes) -> None:
        self.config, self.batch_sizes = config, batch_sizes
        self.total_microbatches = batch_sizes.sequence_count // config.micro_batch_size
        self.step, self.sequences, self.budget_fraction = 0, 0, 0.0
        self.adaptive = AdaptiveBatchSize(config.micro_batch_size) if batch_sizes.is_adaptive else None

    def advance(self, elapsed_seconds: float) -> StepHyperparameters | None:
        """Return the next step and move past it; or None once the budget is spent."""
        if self.budget_fraction >= 1:
            return None
        step = self._plan_next_step(elapsed_seconds)
        self.step, self.sequences, self.budget_fraction = step.step, step.sequences, step.budget_fraction
        return step

    def record_metrics(self, metrics: dict[str, Tensor]) -> None:
        """Let an adaptive batch size follow the step that was just taken."""
        if self.adaptive and "noise_scale" in metrics:
            max_size = min(self.config.max_batch_size, self.batch_sizes.sequence_count - self.sequences)
            self.adaptive.update(self.step, metrics["noise_scale"], self.config.micro_batch_size, max_size)

    def skip_to(self, sequences: int) -> None:
        """Start a branch: after the first step that has consumed at least the parent's `sequences`."""
        self.step = bisect_left(range(self.batch_sizes.step_count), sequences, key=self._count_sequences)
        self.sequences = sequences
        if self.step == self.batch_sizes.step_count:
            raise UserError(f"the checkpoint has seen {sequences:,} sequences, which is all of this budget; raise it")

    def preview(self, max_records: int) -> list[dict[str, float]]:
        """Evenly spaced steps, with the field names of metrics.jsonl."""
        step_count, records = self.batch_sizes.step_count, []
        for number in np.linspace(1, step_count, min(step_count, max_records)).round().astype(int).tolist():
            step = self._plan_step(number, self._count_sequences(number - 1))
            records.append({"step": number} | self.describe_step(step))
        return records

    def describe_step(self, step: StepHyperparameters) -> dict[str, float]:
        position = {"sequences": step.sequences, "tokens": step.sequences * self.config.seq_len}
        return position | {"batch_size": step.batch_size, "lr": step.lr, "mask_prob": step.mask_prob}

    def state_dict(self) -> dict[str, Any]:
        state = {"step": self.step, "sequences": self.sequences, "budget_fraction": self.budget_fraction}
        return state | {"adaptive": asdict(self.adaptive)} if self.adaptive else state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.step, self.sequences, self.budget_fraction = state["step"], state["sequences"], state["budget_fraction"]
        if self.adaptive:
            self.adaptive = AdaptiveBatchSize(**state["adaptive"])

    def __str__(self) -> str:
        steps = f"{'up to ' if self.adaptive else ''}{self.batch_sizes.step_count:,} steps"
        return f"{steps}, {self.batch_sizes.sequence_count * self.config.seq_len:,} tokens"

    def _plan_next_step(self, elapsed_seconds: float) -> StepHyperparameters:
        if not self.adaptive:
            return self._plan_step(self.step + 1, self.sequences)
        batch_size, total = self.adaptive.batch_size, self.batch_sizes.sequence_count
        end = self.sequences + batch_size
        return self._create_step_at(end / total if end + batch_size <= total else 1.0, batch_size)

    def _create_step_at(self, fraction: float, batch_size: int) -> StepHyperparameters:
        lr_index = max(0, math.ceil(fraction * self.total_microbatches) - 1)
        return self._create_step(self.step + 1, self.sequences, batch_size, fraction, lr_index)

    def _plan_step(self, number: int, sequences_before: int) -> StepHyperparameters:
        start, end = self._count_sequences(number - 1), self._count_sequences(number)
        fraction, lr_index = end / self.batch_sizes.sequence_count, end // self.config.micro_batch_size - 1
        return self._create_step(number, sequences_before, end - start, fraction, lr_index)

    def _create_step(
        self, number: int, sequences_before: int, batch_size: int, fraction: float, lr_index: int
    ) -> StepHyperparameters:
        lr = float(compute_learning_rate(self.config, lr_index, self.total_microbatches))
        lr *= compute_lr_batch_factor(self.config, batch_size)
        mask_prob = get_mask_probability(self.config, fraction)
        return StepHyperparameters(number, sequences_before + batch_size, fraction, batch_size, lr, mask_prob, lr_index)

    def _count_sequences(self, step_count: int) -> int:
        return self.batch_sizes.truncate(step_count).sequence_count
