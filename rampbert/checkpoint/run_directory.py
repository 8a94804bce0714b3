"""A live run's directory: its lock, its record (run.json), and whether a command continues the same run."""

import os
import shlex
import time
import uuid
from contextlib import ExitStack, suppress
from dataclasses import asdict, fields, replace
from itertools import count
from operator import attrgetter
from pathlib import Path
from typing import Any

from rampbert.checkpoint.migrations import FORMAT_VERSION, read_checkpoint_metadata, read_run_record
from rampbert.config import Config, load_config
from rampbert.config.schema import SECTIONS
from rampbert.distributed.context import DistributedContext
from rampbert.model.checksums import STATE_FILENAME
from rampbert.utils.errors import UserError
from rampbert.utils.filesystem import acquire_file_lock, write_json, write_text
from rampbert.utils.logging import log_info
from rampbert.utils.provenance import get_provenance
from rampbert.utils.run_layout import RunLayout


class RunDirectory(RunLayout):
    """Locked from construction until `close`. Every rank calls the methods, and rank 0 does the file operations.

    `record` is the content of run.json. It is empty while there is nothing to resume from.
    """

    def __init__(self, requested_path: str | None, distributed: DistributedContext) -> None:
        default_path = f"runs/{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:6]}"
        super().__init__(distributed.run_on_rank_zero(lambda: Path(requested_path or default_path).expanduser()))
        self.distributed = distributed
        with ExitStack() as exit_stack:
            self.record: dict[str, Any] = distributed.run_on_rank_zero(lambda: self._open(exit_stack))
            self.is_finished = distributed.run_on_rank_zero(lambda: self._has_finished(self.record))
            self.close = exit_stack.pop_all().close

    def resolve_resume_config(self, config: Config) -> Config:
        """`config`, with what the first start resolved. Rejects any change that would alter the result."""
        if not self.record:
            return config
        stored = load_config(None, self.record["config"])
        model, train, run = config.model, config.train, config.run
        if model.init_from:
            model = model.with_architecture_of(stored.model, keep_given=True)
        derived_keys = set(train.auto_keys)
        if train.per_device_batch_size and stored.train.per_device_batch_size:
            derived_keys.add("micro_batch_size")
        try:
            train = replace(train, **{key: getattr(stored.train, key) for key in derived_keys})
        except UserError as error:  # a batch size that was given does not fit the stored one
            raise self._create_mismatch_error(str(error)) from None
        if run.precision == "auto":
            run = replace(run, precision=stored.run.precision)
        config = Config(model, config.data.with_defaults_from(stored.data), train, run)
        for name, section in SECTIONS.items():
            for key in [f"{name}.{field.name}" for field in fields(section) if not field.metadata["mutable_on_resume"]]:
                if (stored_value := attrgetter(key)(stored)) != (value := attrgetter(key)(config)):
                    raise self._create_mismatch_error(f"{key} was {stored_value} and is now {value}")
        return config

    def check_data_fingerprint(self, fingerprint: dict[str, str]) -> None:
        for key, stored_value in self.record.get("data", {}).items():
            if fingerprint[key] != stored_value:
                raise self._create_mismatch_error(f"the content of {key} differs")

    def check_implementation(self, implementation: dict[str, str]) -> None:
        """Reject a resume whose code gives another model type or optimizer. Format 1 recorded neither."""
        for name, stored_value in self.record.get("implementation", {}).items():
            if implementation[name] != stored_value:
                raise UserError(
                    f"the {name} of {self.path} was {stored_value} and is now {implementation[name]}; resume it with "
                    "the code that started it (model.py and utils.py, through train.py), or choose another run.dir"
                )

    def record_start(self, config: Config, **entries: Any) -> None:
        """Write config.yaml, and run.json with the given further `entries`."""

        def write_files() -> dict[str, Any]:
            if self.record:
                self.record["resumes"].append(get_provenance())
            else:
                self._rename_if_present(self.metrics_path)  # of an attempt that ended before its first checkpoint
                self.record = {"id": uuid.uuid4().hex[:12], "has_checkpoint": False, "resumes": []} | get_provenance()
            self._rename_if_present(self.final_directory)  # an export that the user put there
            self.record |= {"format_version": FORMAT_VERSION, "config": asdict(config), "finished": False}
            self.update_record(working_directory=os.getcwd(), **entries)
            write_text(self.config_path, str(config))
            return self.record

        self.record = self.distributed.run_on_rank_zero(write_files)

    def update_record(self, **entries: Any) -> None:
        """Call on rank 0 only."""
        self.record |= entries
        write_json(self.record_path, self.record)

    def _open(self, exit_stack: ExitStack) -> dict[str, Any]:
        self._lock(exit_stack)
        if not self.record_path.exists():
            outputs = [self.config_path, self.metrics_path, self.checkpoints_directory, self.final_directory]
            if existing := next(filter(Path.exists, outputs), None):
                raise UserError(f"{existing} already exists, and is not part of a rampbert run; choose another run.dir")
            return {}
        record = read_run_record(self)
        if self.list_checkpoints() or self._has_finished(record):
            return record
        if record["has_checkpoint"] or record["finished"]:
            raise UserError(
                f"{self.path} holds a run whose checkpoints and final/ are missing; restore them, or choose "
                "another run.dir"
            )
        return {}

    def _has_finished(self, record: dict[str, Any]) -> bool:
        return bool(record.get("finished")) and self.final_directory.is_dir()

    def _lock(self, exit_stack: ExitStack) -> None:
        new_directories = [path for path in (self.path, *self.path.parents) if not os.path.lexists(path)]
        try:
            self.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UserError(f"cannot create run.dir {self.path}: {error.strerror}") from None
        exit_stack.enter_context(acquire_file_lock(self.lock_path, f"another live run is using {self.path}"))
        exit_stack.callback(self._remove_if_unused, new_directories)

    def _remove_if_unused(self, new_directories: list[Path]) -> None:
        """A start that was rejected leaves no directory behind."""
        with suppress(OSError):
            if new_directories and list(self.path.iterdir()) == [self.lock_path]:
                self.lock_path.unlink()
                for directory in new_directories:
                    directory.rmdir()

    def _rename_if_present(self, path: Path) -> None:
        if path.exists() and (path.is_dir() or path.stat().st_size):
            candidates = (path.with_stem(f"{path.stem}-old-{number}") for number in count(1))
            log_info(f"{path} is renamed to {path.rename(next(new for new in candidates if not new.exists())).name}")

    def _create_mismatch_error(self, difference: str) -> UserError:
        return UserError(
            f"{self.path} holds another run: {difference}. To resume it with its own settings, run "
            f"`python train.py {shlex.quote(str(self.config_path))}`. For a new run, choose another run.dir; "
            f"to continue this one with the change, also set run.branch_from={self.path}"
        )


def find_run_metadata(model_directory: Path) -> dict[str, Any] | None:
    """The config and data fingerprint of the run that wrote this `final/` or checkpoint; None for any other model."""
    for path in (model_directory.absolute(), model_directory.resolve()):
        if (layout := RunLayout.from_model_directory(path)).holds_run():
            return read_run_record(layout)
    return read_checkpoint_metadata(model_directory) if (model_directory / STATE_FILENAME).is_file() else None
