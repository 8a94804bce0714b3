"""The schedule of a run whose budget is wall-clock time."""

import math
import statistics
from collections import deque
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rampbert.config import TrainConfig
from rampbert.training.schedule.batch_sizes import BatchSizes, is_unbounded
from rampbert.training.schedule.steps import Schedule, StepHyperparameters
from rampbert.utils.errors import UserError

# The time reserved for ending a run, besides evaluation. All are well above what was measured.
EXIT_SECONDS = 2.0
WANDB_EXIT_SECONDS = 10.0
SAVED_BYTES_PER_PARAMETER = 16  # a checkpoint and the export
DISK_BYTES_PER_SECOND = 1e8


class TimeBudgetSchedule(Schedule):
    """`train.max_minutes`: the same curves, as functions of the fraction of the time spent.

    Each step takes its fraction of the remaining time, so compiling or resuming skips no part of a curve. All ranks
    pass the same `elapsed_seconds`, and so get the same steps. A smaller budget of another kind still wins.
    """

    def __init__(self, config: TrainConfig, batch_sizes: BatchSizes) -> None:
        super().__init__(config, batch_sizes)
        self.total_seconds = self.deadline_seconds = 60 * (config.max_minutes or 0)
        self.shared_budget_fraction: Tensor = torch.zeros(()).share_memory_()
        self.eval_sequence_count = 0
        self.step_starts: deque[tuple[float, int]] = deque(maxlen=10)  # the elapsed seconds and sequences before each
        self.is_compile_step = True

    def reserve_exit_time(self, parameter_count: int, eval_sequence_count: int, use_wandb: bool) -> None:
        """End training early enough to evaluate, save and exit inside the budget."""
        save_seconds = parameter_count * SAVED_BYTES_PER_PARAMETER / DISK_BYTES_PER_SECOND
        self.deadline_seconds = self.total_seconds - save_seconds - EXIT_SECONDS - WANDB_EXIT_SECONDS * use_wandb
        self.eval_sequence_count = eval_sequence_count

    def preview(self, max_records: int) -> list[dict[str, float]]:
        """Evenly spaced times, as if starting and ending took none."""
        steps = [
            self._create_step_at(f, self.batch_sizes.get_size_at(f)) for f in np.linspace(0, 1, max_records).tolist()
        ]
        return [
            {"elapsed_s": self.total_seconds * step.budget_fraction}
            | {name: getattr(step, name) for name in ("batch_size", "lr", "mask_prob")}
            for step in steps
        ]

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.shared_budget_fraction.fill_(self.budget_fraction)

    def __str__(self) -> str:
        other_budget = "" if is_unbounded(self.batch_sizes) else f" or at most {super().__str__()}"
        return f"{self.config.max_minutes:g} minutes{other_budget}"

    def _plan_next_step(self, elapsed_seconds: float) -> StepHyperparameters:
        self.shared_budget_fraction.fill_(self.budget_fraction)
        seconds_per_sequence = self._measure_seconds_per_sequence(elapsed_seconds)
        # Twice the training time: evaluation is uncompiled, and a periodic one may just have been due.
        remaining_seconds = (
            self.deadline_seconds - elapsed_seconds - 2 * self.eval_sequence_count * seconds_per_sequence
        )
        if remaining_seconds <= 0 and self.step <= 2:
            raise UserError(
                f"train.max_minutes ({self.config.max_minutes}) leaves no time to train: starting took "
                f"{elapsed_seconds:.0f} s"
            )
        remaining_sequences = self.batch_sizes.sequence_count - self.sequences
        remaining_sequences -= remaining_sequences % self.config.micro_batch_size  # a branch may start between two
        batch_size = self.adaptive.batch_size if self.adaptive else self.batch_sizes.get_size_at(self.budget_fraction)
        batch_size = min(batch_size, remaining_sequences)
        step_seconds, min_next_size = batch_size * seconds_per_sequence, batch_size if self.adaptive else 1
        if remaining_seconds <= 2 * step_seconds or remaining_sequences - batch_size < min_next_size:
            return self._create_step_at(1.0, batch_size)
        time_fraction = self.budget_fraction + (1 - self.budget_fraction) * step_seconds / remaining_seconds
        sequence_fraction = (self.sequences + batch_size) / self.batch_sizes.sequence_count
        step_fraction = (self.step + 1) / (self.config.max_steps or math.inf)
        return self._create_step_at(max(time_fraction, sequence_fraction, step_fraction), batch_size)

    def _measure_seconds_per_sequence(self, elapsed_seconds: float) -> float:
        """The median over the latest steps, without the first step of this process."""
        if not self.is_compile_step:
            self.step_starts.append((elapsed_seconds, self.sequences))
        self.is_compile_step = False
        seconds, sequences = np.diff(np.reshape(self.step_starts, (-1, 2)), axis=0).T
        return statistics.median_low((seconds / sequences).tolist() or [0.0])
