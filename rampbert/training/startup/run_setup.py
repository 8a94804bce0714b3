"""What one start of a run finds and resolves before it builds a model."""

from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from rampbert.checkpoint.manager import recover_latest_checkpoint, verify_checkpoint
from rampbert.checkpoint.run_directory import RunDirectory
from rampbert.config import Config
from rampbert.data.corpus import PinnedPreprocessing, compute_data_fingerprint, get_absolute_paths
from rampbert.distributed.context import DistributedContext
from rampbert.kernels.dispatch import Backend
from rampbert.training.forward_sizes import ForwardSizes, describe_forward_conditions
from rampbert.training.runtime import resolve_runtime
from rampbert.training.schedule.batch_sizes import BatchSizeFunction
from rampbert.training.startup.branching import count_parent_sequences, find_branch_checkpoint
from rampbert.training.startup.resolution import resolve_config, skip_compilation_if_brief
from rampbert.training.validation import open_eval_datasets


class RunSetup:
    """Locks the run directory until `close`, resolves the config, opens the data and finds the initial checkpoint.

    `checkpoint` is that of this run if `is_resumed`, and otherwise the parent's of a branch, or None.
    """

    def __init__(self, config: Config, distributed: DistributedContext, get_batch_sizes: BatchSizeFunction) -> None:
        self.distributed = distributed
        with ExitStack() as exit_stack:  # releases the lock if the config is rejected
            self.directory = exit_stack.enter_context(closing(RunDirectory(config.run.dir, distributed)))
            config = self.directory.resolve_resume_config(config)
            runtime = resolve_runtime(config.run, config.train.max_minutes, distributed)
            resume_point = self._find_resume_point()
            self.config, self.model_config, self.corpus, self.schedule = resolve_config(
                config, runtime, resume_point, get_batch_sizes
            )
            self.runtime = skip_compilation_if_brief(self.config, self.model_config, self.schedule, runtime)
            self.is_resumed = resume_point is not None
            self.checkpoint = resume_point.model_directory if resume_point else self._join_parent()
            self.eval_datasets = {
                split: open_eval_datasets(self.corpus, self.config, split) for split in ("val", "test")
            }
            self.data_fingerprint = distributed.run_on_rank_zero(lambda: compute_data_fingerprint(self.corpus))
            self.directory.check_data_fingerprint(self.data_fingerprint)
            self.close = exit_stack.pop_all().close

    def record_start(
        self, implementation: dict[str, str], forward_sizes: ForwardSizes, backends: dict[str, Backend]
    ) -> None:
        """Write config.yaml and run.json, unless a resumed run's `implementation` has changed."""
        self.directory.check_implementation(implementation)
        entries: dict[str, Any] = {
            "kernels": backends,
            "gpu": self.runtime.gpu_name,
            "data": self.data_fingerprint,
            "preparation_version": self.corpus.preparation_version,
            "forward": {"sizes": forward_sizes, "conditions": describe_forward_conditions(self.config, self.runtime)},
            "shards": get_absolute_paths(self.corpus.mix),
            "implementation": implementation,
        }
        self.directory.record_start(self.config, **entries)

    def _find_resume_point(self) -> PinnedPreprocessing | None:
        """The model directory from which this run continues, and its preparation version; None on a first start."""
        directory = self.directory
        if not directory.record:
            return None
        model_directory = directory.final_directory
        if not directory.is_finished:
            model_directory = recover_latest_checkpoint(directory, self.distributed)
        return PinnedPreprocessing(model_directory, directory.record["preparation_version"])

    def _join_parent(self) -> Path | None:
        """For a branch, return the parent's checkpoint, and move the schedule to its position."""
        if not (branch_from := self.config.run.branch_from):
            return None
        checkpoint = self.distributed.run_on_rank_zero(lambda: find_branch_checkpoint(branch_from))
        verify_checkpoint(checkpoint, self.distributed)
        self.schedule.skip_to(count_parent_sequences(checkpoint, self.config.train.seq_len))
        return checkpoint
