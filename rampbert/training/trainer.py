"""The Trainer: it builds the parts of a run from its RunSetup, restores their state, and runs the loop."""

import copy
import math
import signal
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rampbert.checkpoint.manager import (
    CheckpointManager,
    remove_incomplete_saves,
    verify_checkpoint,
)
from rampbert.checkpoint.migrations import read_checkpoint_metadata
from rampbert.checkpoint.sharded import read_trainer_shards, restore_weight_shards
from rampbert.checkpoint.state import TrainState, read_trainer_tensors, restore_weights
from rampbert.config import Config, load_config
from rampbert.data.dataloader import get_dataloader
from rampbert.data.datasets import BERTDataset
from rampbert.data.masking import Batch
from rampbert.data.rng import RngStream, fold_in
from rampbert.distributed.context import init_distributed
from rampbert.distributed.host_sync import HostSynchronizer
from rampbert.metrics.logger import MetricsLogger, MetricsRecord
from rampbert.metrics.profiler import profile_step
from rampbert.metrics.wandb_logger import WandbLogger, apply_sweep_values
from rampbert.model.encoder import BERT
from rampbert.model.loading import ModelClass, load_model
from rampbert.model.model_card import create_model_card
from rampbert.optim.lr_scheduler import (
    OneCycleScheduler,
    advance_scheduler,
    compute_branch_lr_limit,
    compute_lr_batch_factor,
    scale_learning_rates,
)
from rampbert.optim.optimizers import get_optimizer_and_scheduler
from rampbert.training.forward_sizes import select_forward_sizes
from rampbert.training.run import Callback, Run
from rampbert.training.schedule import StepHyperparameters, TimeBudgetSchedule
from rampbert.training.schedule.batch_sizes import BatchSizeFunction, get_batch_size_schedule, is_unbounded
from rampbert.training.signals import StopSignalHandler, ignore_stop_signals, iterate_and_stop_workers
from rampbert.training.startup.backends import select_backends
from rampbert.training.startup.branching import find_decayed_lr_fraction
from rampbert.training.startup.initial_model import ModelBuilder
from rampbert.training.startup.run_setup import RunSetup
from rampbert.training.startup.step_builder import build_train_step
from rampbert.training.train_step import OptimizerFunction
from rampbert.training.validation import compute_eval_metrics, count_eval_sequences
from rampbert.utils.device import configure_torch
from rampbert.utils.errors import Diverged, UserError
from rampbert.utils.filesystem import PathLike
from rampbert.utils.logging import log_info

MIN_DIVERGENT_STEPS = 4
NOISE_SCALE_INTERVAL = 5  # steps between the measurements that have a cost
DEFAULT_FUNCTIONS = (get_optimizer_and_scheduler, get_batch_size_schedule, get_dataloader)


class Trainer:
    """One start of a run. Constructing it locks the run directory and resolves the config; `train` does the rest.

    Args:
        model: a BERT, or a class or function that builds one from a BERTConfig.
        dataset_class: the class of the training datasets. None: the one that `train.in_memory` selects.
        get_batch_size_schedule, get_optimizer_and_scheduler, get_dataloader: replacements for the package's own.
        callbacks: each is called with the Run and every metrics record.
        start_time: the `time.monotonic()` from which `train.max_minutes` counts. None: now.
    """

    def __init__(
        self,
        config: Config | PathLike,
        *,
        model: BERT | ModelClass = BERT,
        dataset_class: type[BERTDataset] | None = None,
        get_batch_size_schedule: BatchSizeFunction = get_batch_size_schedule,
        get_optimizer_and_scheduler: OptimizerFunction = get_optimizer_and_scheduler,
        get_dataloader: Callable[..., Iterable[Batch]] = get_dataloader,
        callbacks: Sequence[Callback] = (),
        start_time: float | None = None,
    ) -> None:
        self.start_time = start_time or time.monotonic()
        self.get_optimizer_and_scheduler, self.callbacks = get_optimizer_and_scheduler, callbacks
        self.get_dataloader = partial(get_dataloader, dataset_class=dataset_class)
        functions = {
            "optimizer": get_optimizer_and_scheduler,
            "batch sizes": get_batch_size_schedule,
            "loader": get_dataloader,
        }
        self.custom_components = [name for name, function in functions.items() if function not in DEFAULT_FUNCTIONS]
        self.model_class: ModelClass = model
        self.given_model = model if isinstance(model, BERT) else None
        config = apply_sweep_values(load_config(config))  # a validated copy: the caller may have edited it
        self.distributed = init_distributed(config.run)
        self.is_sharded = self.distributed.layout.is_sharded
        if self.given_model:
            template = copy.deepcopy(self.given_model) if self.is_sharded else self.given_model
            self.model_class = lambda _: copy.deepcopy(template)  # for loading a result, which needs an unsharded one
            model_section = replace(config.model, dropout=self.given_model.config.dropout)
            config = replace(config, model=model_section.with_architecture_of(self.given_model.config))

        self.setup = setup = RunSetup(config, self.distributed, get_batch_size_schedule)
        self.config, self.runtime, self.schedule, self.directory = (
            setup.config,
            setup.runtime,
            setup.schedule,
            setup.directory,
        )
        self.exit_stack = ExitStack()
        self.exit_stack.enter_context(closing(setup))

    def train(self) -> Run:
        """Train until the budget is spent or a stop is requested, and return the run so far. Call it once."""
        with self.exit_stack:
            if self.directory.is_finished:
                log_info(f"{self.directory.path} has already finished")
                return Run(
                    self.config,
                    partial(load_model, self.directory.path.absolute(), self.model_class),
                    self.directory.path,
                )
            self._build_components()
            self._restore_state()
            if self.config.model.init_from and not self.setup.checkpoint and self.setup.eval_datasets["val"]:
                self._evaluate("val")  # the loss to improve on
            if self._run_steps():
                self._finish()
        return self._report_outcome()

    # The loop.

    def _run_steps(self) -> bool:
        """Return whether training is complete, as opposed to stopped by a signal or a callback."""
        run_config, state = self.config.run, self.state
        micro_batches = self._create_micro_batches()
        clock_origin, last_save_seconds = self.start_time - state.elapsed_seconds, state.elapsed_seconds
        hosts = HostSynchronizer(self.distributed, state.elapsed_seconds)

        while not self._should_stop_early() and (step := self.schedule.advance(state.elapsed_seconds)):
            step, metrics = self._take_step(step, micro_batches)
            if is_logged := step.step == 1 or step.is_last or _is_multiple(step.step, run_config.log_interval):
                values = self.schedule.describe_step(step) | {name: value.item() for name, value in metrics.items()}
                self._run_callbacks(self.logger.log_training(values, time.monotonic() - clock_origin))
                self._raise_if_diverged()
            if is_validated := bool(self.setup.eval_datasets["val"]) and self._is_validation_due(step):
                state.record_validation(step.step, self._evaluate("val"))

            stop_code, state.elapsed_seconds = hosts.synchronize(
                self.signals.signal_number or self.run.stop_requested,
                time.monotonic() - clock_origin,
                is_required=is_logged or is_validated or isinstance(self.schedule, TimeBudgetSchedule),
            )
            is_save_due = _is_multiple(step.step, run_config.save_interval) or (
                run_config.save_minutes and state.elapsed_seconds - last_save_seconds >= 60 * run_config.save_minutes
            )
            if stop_code or is_save_due or step.is_last or state.best_step == step.step:
                self._save_checkpoint()
                last_save_seconds = state.elapsed_seconds
            self.checkpoints.wait(block=False)
            if stop_code and not step.is_last:
                self.signals.signal_number = stop_code
                self.distributed.run_on_all_ranks(self.checkpoints.wait)
                return False
        return True

    def _take_step(
        self, step: StepHyperparameters, micro_batches: Iterator[Batch]
    ) -> tuple[StepHyperparameters, dict[str, Tensor]]:
        """Return the step with the learning rate that the scheduler gave it, and its metrics."""
        seq_len, rng_rank = self.config.train.seq_len, self.distributed.rng_rank
        torch.manual_seed(fold_in(self.config.train.seed, RngStream.DROPOUT, step.step - 1, rng_rank).item())
        scheduled_lr = advance_scheduler(self.train_step.lr_scheduler, step.lr_index)
        lr_factor = self._compute_branch_warmup_factor(step, scheduled_lr)
        step = replace(step, lr=scheduled_lr * lr_factor * compute_lr_batch_factor(self.config.train, step.batch_size))
        self.train_step.update_quantization(step.budget_fraction)
        if "optimizer" in self.custom_components:  # its scheduler may anneal an attribute of the model
            self.train_step.check_for_model_changes()
        measure_noise = self.schedule.adaptive is not None or _is_multiple(step.step, NOISE_SCALE_INTERVAL)
        is_profiled = step.step in self.config.run.profile_steps and self.distributed.rank == 0
        trace_path = self.directory.profile_directory / f"step-{step.step}.json"
        with (
            profile_step(trace_path, self.runtime.device) if is_profiled else nullcontext(),
            scale_learning_rates(self.train_step.optimizer, lr_factor),
        ):
            metrics = self.train_step(micro_batches, step.batch_size, measure_noise)
        self.schedule.record_metrics(metrics)
        self.logger.advance(step.step, step.sequences * seq_len, step.budget_fraction)
        return step, metrics

    def _compute_branch_warmup_factor(self, step: StepHyperparameters, scheduled_lr: float) -> float:
        if not (self.state.branch_warmup and isinstance(self.train_step.lr_scheduler, OneCycleScheduler)):
            return 1.0
        limit = compute_branch_lr_limit(self.config.train, step.budget_fraction, *self.state.branch_warmup)
        return min(1.0, limit / scheduled_lr)

    def _is_validation_due(self, step: StepHyperparameters) -> bool:
        if interval := self.config.run.val_interval_tokens:  # at the first step that reaches each multiple
            seq_len = self.config.train.seq_len
            return step.is_last or step.sequences * seq_len % interval < step.batch_size * seq_len
        return step.is_last or _is_multiple(step.step, self.config.run.val_interval)

    def _evaluate(self, split: str) -> float:
        start_time, datasets = time.perf_counter(), self.setup.eval_datasets[split]
        # Step 0 is scored as the last step will be, so that the two losses are comparable.
        self.train_step.update_quantization(self.schedule.budget_fraction if self.schedule.step else 1.0)
        model = self.train_step.eval_model
        metrics = compute_eval_metrics(model, datasets, self.train_step.forward_sizes[0], self.runtime, split)
        self._run_callbacks(self.logger.log_evaluation(metrics, time.perf_counter() - start_time))
        return metrics[f"{split}_loss"]

    def _run_callbacks(self, record: MetricsRecord) -> None:
        for callback in self.callbacks:
            callback(self.run, record)
        if self.callbacks:
            self.train_step.check_for_model_changes()

    def _should_stop_early(self) -> bool:
        return self.state.validations_since_best >= (self.config.train.early_stop_patience or math.inf)

    def _raise_if_diverged(self) -> None:
        detector, step, limit = (
            self.train_step.divergence_detector,
            self.schedule.step,
            self.config.run.divergence_patience,
        )
        divergent_steps = int(detector.consecutive_divergent_steps)
        if limit and divergent_steps >= min(limit, max(MIN_DIVERGENT_STEPS, self.schedule.batch_sizes.step_count // 4)):
            self.distributed.run_on_all_ranks(self.checkpoints.wait)
            advice = "it has no stable checkpoint, so start again"
            if checkpoint := self.checkpoints.find_checkpoint_at_or_before(detector.get_last_stable_step(step)):
                advice = f"branch from its last stable checkpoint with --run.branch_from={checkpoint}"
            raise Diverged(
                f"the run diverged: for {divergent_steps} steps up to step {step}, the loss was not finite or far "
                f"above its best; {advice}, in a new run.dir and at a lower train.max_lr"
            )

    def _save_checkpoint(self) -> None:
        self._raise_if_diverged()
        self.checkpoints.save(
            self.schedule.step,
            self.train_step.state_dict(),
            {name: component.state_dict() for name, component in self._get_json_components().items()},
            self.state.best_step,
            self.train_step.divergence_detector.get_last_stable_step(self.schedule.step),
        )

    def _finish(self) -> None:
        self.distributed.run_on_all_ranks(self.checkpoints.wait)
        if self._should_stop_early() and (best_step := self.state.best_step):
            log_info(f"stopping early: the model is that of step {best_step:,}, which had the best validation loss")
            verify_checkpoint(checkpoint := self.directory.get_checkpoint_directory(best_step), self.distributed)
            (restore_weight_shards if self.is_sharded else restore_weights)(self.model, checkpoint)
        if self.setup.eval_datasets["test"]:
            self._evaluate("test")
        self.logger.flush()
        self.checkpoints.export_final()

    def _report_outcome(self) -> Run:
        if self.run.finished:
            self.distributed.run_on_rank_zero(lambda: log_info(self.run.describe_result()))
        else:
            log_info(f"stopped after step {self.schedule.step:,}; to resume, add --run.dir={self.run.dir}")
            if self.signals.signal_number in (signal.SIGTERM, signal.SIGUSR1):  # the process was told to exit
                raise SystemExit(128 + self.signals.signal_number)
        self.model.eval()
        if self.is_sharded:
            return replace(self.run, get_model=partial(load_model, self.run.dir.absolute(), self.model_class))
        return self.run

    # Start-up.

    def _build_components(self) -> None:
        config, runtime, directory, enter = self.config, self.runtime, self.directory, self.exit_stack.enter_context
        enter(configure_torch(runtime.device, config.run.deterministic))
        self.distributed.run_on_rank_zero(lambda: remove_incomplete_saves(directory))
        builder = ModelBuilder(self.setup, self.model_class, self.given_model)
        model, exporter = builder.build(create_model_card(config, str(self.schedule), self.custom_components))
        parameter_count = sum(parameter.numel() for parameter in model.parameters())
        forward_sizes = select_forward_sizes(model, config, runtime, self.schedule.batch_sizes, directory.record)
        backends = select_backends(config, runtime, model.config, forward_sizes[0], directory.record)
        functions = self.get_optimizer_and_scheduler, builder.load_shards
        self.model = model
        self.train_step = enter(build_train_step(model, runtime, config, forward_sizes, backends, *functions))
        self._prepare_time_budget(parameter_count)

        is_custom = "optimizer" in self.custom_components
        optimizer_name = type(self.train_step.optimizer).__name__ if is_custom else config.train.optimizer
        implementation = {"model type": exporter.config["model_type"], "optimizer": optimizer_name}
        self.setup.record_start(implementation, forward_sizes, backends)
        log_info(f"{directory.path}: {parameter_count:,} parameters, {optimizer_name}, {self.schedule}")
        kernels = ", ".join(f"{name}: {backend}" for name, backend in backends.items())
        log_info(f"{runtime}; forward sizes {forward_sizes}; {kernels}")

        is_writer, wandb_logger = self.distributed.rank == 0, None
        if is_writer and config.run.use_wandb:
            wandb_logger = enter(WandbLogger(config, directory.path, directory.record["id"]))
        self.logger = enter(closing(MetricsLogger(directory.metrics_path if is_writer else None, wandb_logger)))
        self.checkpoints = enter(closing(CheckpointManager(directory, model, exporter, config.run.keep_checkpoints)))
        self.signals, self.state = enter(StopSignalHandler()), TrainState()
        self.run = Run(config, lambda: model, directory.path)

    def _prepare_time_budget(self, parameter_count: int) -> None:
        if not isinstance(self.schedule, TimeBudgetSchedule):
            return
        eval_sequence_count = sum(map(count_eval_sequences, self.setup.eval_datasets.values()))
        self.schedule.reserve_exit_time(parameter_count, eval_sequence_count, self.config.run.use_wandb)
        if not isinstance(self.train_step.lr_scheduler, OneCycleScheduler) and is_unbounded(self.schedule.batch_sizes):
            raise UserError(
                "a scheduler of your own needs a budget in epochs, steps or tokens besides train.max_minutes"
            )

    def _restore_state(self) -> None:
        if not (checkpoint := self.setup.checkpoint):
            return
        if self.is_sharded:
            tensors = read_trainer_shards(checkpoint, self.model, self.distributed)
        else:
            tensors = read_trainer_tensors(checkpoint)
        self.train_step.load_state_dict(tensors, optimizer_only=not self.setup.is_resumed)
        if self.setup.is_resumed:
            states = read_checkpoint_metadata(checkpoint)["components"]
            for name, component in self._get_json_components().items():
                component.load_state_dict(states[name])
        elif (lr_fraction := find_decayed_lr_fraction(checkpoint)) is not None:
            self.state.branch_warmup = [self.schedule.sequences / self.schedule.batch_sizes.sequence_count, lr_fraction]
        self.logger.set_position(self.schedule.step, self.schedule.sequences * self.config.train.seq_len)
        log_info(f"{'resuming' if self.setup.is_resumed else 'branching'} from {checkpoint}")

    def _create_micro_batches(self) -> Iterator[Batch]:
        loader = self.get_dataloader(
            self.setup.corpus.mix,
            self.setup.corpus.tokenizer,
            replace(self.config.train),
            start=self.schedule.sequences,
            rank=self.distributed.data_parallel_rank,
            world_size=self.distributed.data_parallel_size,
            shared_budget_fraction=self.schedule.shared_budget_fraction,
            worker_init_fn=ignore_stop_signals,
        )
        return self.exit_stack.enter_context(iterate_and_stop_workers(loader))

    def _get_json_components(self) -> dict[str, Any]:
        """The components whose state goes into a checkpoint's state.json. TrainStep holds those with tensors."""
        return {"schedule": self.schedule, "train_state": self.state, "logger": self.logger}


def train(config: Config | PathLike, *, model: BERT | ModelClass = BERT, callbacks: Sequence[Callback] = ()) -> Run:
    """Train, or resume the run in `run.dir`. After Ctrl-C, return the run so far. See Trainer for the arguments."""
    return Trainer(config, model=model, callbacks=callbacks).train()


def _is_multiple(step: int, interval: int | None) -> bool:
    return bool(interval and step % interval == 0)
