"""The schedule: each step's batch size, learning rate and mask probability, under any kind of budget."""

from rampbert.config import TrainConfig
from rampbert.data.mixing import TrainData
from rampbert.training.schedule.batch_sizes import BatchSizeFunction, plan_batch_sizes
from rampbert.training.schedule.steps import Schedule, StepHyperparameters
from rampbert.training.schedule.time_budget import TimeBudgetSchedule

__all__ = ["Schedule", "StepHyperparameters", "TimeBudgetSchedule", "create_schedule"]


def create_schedule(
    config: TrainConfig, train_files: TrainData, custom_function: BatchSizeFunction | None = None
) -> Schedule:
    schedule_class = TimeBudgetSchedule if config.max_minutes else Schedule
    return schedule_class(config, plan_batch_sizes(config, train_files, custom_function))
