"""Write, verify and rotate checkpoints. Each is a model directory, plus trainer.safetensors and state.json.

In a sharded layout, a directory of every rank's shards takes the place of each safetensors file.
"""

import os
import shutil
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from rampbert.checkpoint.migrations import read_checkpoint_metadata
from rampbert.checkpoint.run_directory import RunDirectory
from rampbert.checkpoint.sharded import copy_owned_chunks
from rampbert.checkpoint.state import TRAINER_FILENAME, TRAINER_SHARDS_NAME, copy_to_host, is_saved_in_place
from rampbert.distributed.context import DistributedContext
from rampbert.model.checksums import STATE_FILENAME, CorruptCheckpointError, compute_checksum, verify_checksums
from rampbert.model.encoder import BERT
from rampbert.model.hf_export import WEIGHTS_FILENAME, Exporter
from rampbert.model.loading import EXTRA_WEIGHT_PREFIX, WEIGHT_SHARDS_NAME
from rampbert.utils.errors import UserError
from rampbert.utils.filesystem import create_directory_atomically, create_temporary_directory, write_json
from rampbert.utils.logging import log_info
from rampbert.utils.run_layout import RunLayout
from rampbert.utils.shard_files import ShardReader, list_whole_chunks, write_chunks

type TensorWriter = Callable[[Path], list[Path]]  # writes into a directory, and returns the paths of its files

# Copied from run.json, so that a checkpoint is complete outside its run directory.
RECORD_KEYS = ("format_version", "config", "data", "preparation_version", "working_directory", "shards")


class CheckpointManager:
    """Writes on a background thread, so that training waits only while the tensors are copied to the host."""

    def __init__(self, directory: RunDirectory, model: BERT, exporter: Exporter, keep_count: int) -> None:
        self.directory, self.model, self.exporter, self.keep_count = directory, model, exporter, keep_count
        self.distributed, self.is_sharded = directory.distributed, directory.distributed.layout.is_sharded
        self.writers = DistributedContext()  # the ranks whose threads write: rank 0 alone, or all
        if self.is_sharded:
            self.writers = replace(self.distributed, control_group=self.distributed.checkpoint_group)
        self.executor = ThreadPoolExecutor(1)
        self.pending_save: Future[None] | None = None

    def save(
        self,
        step: int,
        trainer_tensors: dict[str, Tensor],
        components: dict[str, Any],
        best_step: int | None,
        last_stable_step: int,
    ) -> None:
        """Call on every rank. `components` goes into state.json. Rotation keeps the two named steps' checkpoints."""
        self.wait()  # so that only one copy of the state is held at a time
        if self.distributed.rank > 0 and not self.is_sharded:
            return
        write_tensors, tensors = (self._copy_shards if self.is_sharded else self._copy_whole_state)(trainer_tensors)

        def write_and_rotate() -> None:
            self._write(self.directory.get_checkpoint_directory(step), write_tensors, components)
            if self.distributed.rank == 0:
                self._rotate(best_step, last_stable_step)

        self.pending_save = self.executor.submit(write_and_rotate)
        if any(map(is_saved_in_place, tensors)):
            self.wait()

    def export_final(self) -> None:
        """Mark the run as finished, and write `final/`. Call on every rank. Shards reach rank 0 through the disk."""
        directory, distributed = self.directory, self.distributed
        distributed.run_on_rank_zero(lambda: directory.update_record(finished=True))
        export = partial(self.exporter.export, out=directory.final_directory)
        if not self.is_sharded:
            return distributed.run_on_rank_zero(
                lambda: export({k: copy_to_host(v) for k, v in self.model.state_dict().items()})
            )
        chunks = copy_owned_chunks(self.model.state_dict(), self.model, distributed)
        with create_shared_temporary_directory(directory.path, distributed) as shards_directory:
            distributed.run_on_all_ranks(lambda: write_chunks(chunks, shards_directory, distributed.rank))
            chunks.clear()
            distributed.run_on_rank_zero(lambda: export(ShardReader(shards_directory).read_whole()))

    def find_checkpoint_at_or_before(self, last_step: int) -> Path | None:
        """The newest checkpoint at or before `last_step`."""
        checkpoints = reversed(self.directory.list_checkpoints().items())
        return next((path for step, path in checkpoints if step <= last_step), None)

    def wait(self, block: bool = True) -> None:
        """Raise the error of the pending save, if it failed."""
        if self.pending_save and (block or self.pending_save.done()):
            pending_save, self.pending_save = self.pending_save, None
            pending_save.result()

    def close(self) -> None:
        self.executor.shutdown()

    def _copy_whole_state(self, trainer_tensors: dict[str, Tensor]) -> tuple[TensorWriter, list[Tensor]]:
        """A function that writes the state as it is now, and the tensors that it reads."""
        weights, trainer_tensors = (
            {name: copy_to_host(tensor) for name, tensor in state.items()}
            for state in (self.model.state_dict(), trainer_tensors)
        )

        def write_tensors(directory: Path) -> list[Path]:
            self.exporter.write(weights, directory)
            save_file(trainer_tensors, directory / TRAINER_FILENAME)
            return list(filter(Path.is_file, directory.iterdir()))

        return write_tensors, [*weights.values(), *trainer_tensors.values()]

    def _copy_shards(self, trainer_tensors: dict[str, Tensor]) -> tuple[TensorWriter, list[Tensor]]:
        """As `_copy_whole_state`, for this rank's part."""
        rank = self.distributed.rank
        weight_chunks = copy_owned_chunks(self.model.state_dict(), self.model, self.distributed)
        trainer_chunks = copy_owned_chunks(trainer_tensors, self.model, self.distributed)
        if rank == 0:
            extra_weights = self.exporter.source.extra_weights
            weight_chunks += list_whole_chunks({EXTRA_WEIGHT_PREFIX + k: v for k, v in extra_weights.items()})

        def write_tensors(directory: Path) -> list[Path]:
            paths = write_chunks(weight_chunks, directory / WEIGHT_SHARDS_NAME, rank)
            paths += write_chunks(trainer_chunks, directory / TRAINER_SHARDS_NAME, rank)
            if rank == 0:
                self.exporter.write_metadata(directory)
                paths += filter(Path.is_file, directory.iterdir())
            return paths

        return write_tensors, [chunk.tensor for chunk in weight_chunks + trainer_chunks]

    def _write(self, path: Path, write_tensors: TensorWriter, components: dict[str, Any]) -> None:
        """The directory gets its name only after every writer has reported its checksums."""
        metadata = {key: self.directory.record[key] for key in RECORD_KEYS} | {"components": components}

        def write_and_checksum() -> dict[str, int]:
            return {
                file.relative_to(temporary_directory).as_posix(): compute_checksum(file)
                for file in write_tensors(temporary_directory)
            }

        def commit_checkpoint() -> None:
            write_json(temporary_directory / STATE_FILENAME, metadata | {"files": checksums})
            exit_stack.close()
            if not self.directory.record["has_checkpoint"]:
                self.directory.update_record(has_checkpoint=True)

        try:
            with ExitStack() as exit_stack:
                temporary_directory = self.writers.run_on_rank_zero(
                    lambda: exit_stack.enter_context(create_directory_atomically(path))
                )
                results = self.writers.run_on_all_ranks(write_and_checksum)
                checksums = {name: checksum for result in results for name, checksum in result.items()}
                self.writers.run_on_rank_zero(commit_checkpoint)
        except (OSError, SafetensorError, UserError) as error:
            raise UserError(
                f"failed to write checkpoint {path}: {error}. Rerun with the same run.dir to resume from the "
                "previous one"
            ) from None

    def _rotate(self, best_step: int | None, last_stable_step: int) -> None:
        checkpoints = self.directory.list_checkpoints()
        kept = {*list(checkpoints.values())[-self.keep_count :], self.find_checkpoint_at_or_before(last_stable_step)}
        for step, path in checkpoints.items():
            if path not in kept and step != best_step:
                _remove_checkpoint(path)


@contextmanager
def create_shared_temporary_directory(parent: Path, distributed: DistributedContext) -> Iterator[Path]:
    """Yield the same new directory on every rank. Rank 0 removes it on exit, so end with a collective."""
    with ExitStack() as exit_stack:
        yield distributed.run_on_rank_zero(
            lambda: exit_stack.enter_context(create_temporary_directory(parent / "shards"))
        )


def verify_checkpoint(checkpoint: Path, distributed: DistributedContext) -> None:
    """Raise CorruptCheckpointError unless every file that a resume reads is intact. The ranks divide the files."""
    names = WEIGHTS_FILENAME, WEIGHT_SHARDS_NAME, TRAINER_FILENAME, TRAINER_SHARDS_NAME, "config.json", "tokenizer.json"
    distributed.run_on_rank_zero(lambda: read_checkpoint_metadata(checkpoint))
    distributed.run_on_all_ranks(lambda: verify_checksums(checkpoint, names, distributed.rank, distributed.world_size))


def recover_latest_checkpoint(layout: RunLayout, distributed: DistributedContext) -> Path:
    """Return the checkpoint to resume from, after renaming corrupt newer ones. Call on every rank."""
    errors: dict[Path, str] = {}
    for path in reversed(distributed.run_on_rank_zero(layout.list_checkpoints).values()):
        try:
            verify_checkpoint(path, distributed)
        except CorruptCheckpointError as error:
            errors[path] = str(error)
        else:
            distributed.run_on_rank_zero(lambda: _rename_corrupt_checkpoints(errors))
            return path
    raise UserError(
        f"{layout.path} has no valid checkpoint to resume from ({next(iter(errors.values()))}); nothing was changed. "
        "Restore the file, or choose another run.dir"
    )


def remove_incomplete_saves(layout: RunLayout) -> None:
    """Remove the temporary directories of a run that was killed."""
    for pattern in (".final.*.draft", ".shards.*.draft", f"{layout.checkpoints_directory.name}/.*.draft"):
        for temporary_path in layout.path.glob(pattern):
            shutil.rmtree(temporary_path, ignore_errors=True)


def _rename_corrupt_checkpoints(errors: dict[Path, str]) -> None:
    for path, error in errors.items():
        if os.path.lexists(new_path := path.with_name(f"damaged-{path.name}")):
            _remove_checkpoint(new_path)
        log_info(f"{error}; it is renamed to {path.rename(new_path).name}, and the latest valid checkpoint is used")


def _remove_checkpoint(path: Path) -> None:
    if path.is_symlink():  # the user moved the checkpoint, so its target is not ours to delete
        path.unlink()
    else:  # renamed first, so that a kill never leaves a partial checkpoint under a valid name
        shutil.rmtree(path.rename(path.with_name(f".{path.name}.draft")))
