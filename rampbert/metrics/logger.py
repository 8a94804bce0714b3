"""Write a run's metrics to metrics.jsonl, the progress bar and W&B, and read them back."""

import json
import math
import os
import time
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from rampbert.metrics.wandb_logger import WandbLogger
from rampbert.utils.display import Table
from rampbert.utils.errors import UserError
from rampbert.utils.logging import log_info
from rampbert.utils.run_layout import RunLayout

type MetricsRecord = dict[str, Any]
BAR_FORMAT = "{percentage:3.0f}%|{bar}| {desc} [{elapsed}, {remaining} left]"
STATUS_LINE_INTERVAL_SECONDS = 30


class MetricsLogger:
    """With no `path`, as on every rank but 0, it builds the same records and writes nothing."""

    def __init__(self, path: Path | None, wandb_logger: WandbLogger | None = None) -> None:
        self.enabled, self.wandb_logger = path is not None, wandb_logger
        self.file = open(path or os.devnull, "ab", buffering=0)  # noqa: SIM115
        self.progress_bar: Any = None
        self.status_line_time = -math.inf
        self.set_position(0, 0)

    def set_position(self, step: int, tokens: int) -> None:
        """Start timing at this position of the run."""
        self.step, self.tokens = step, tokens
        self.interval_start_tokens, self.interval_start_time = tokens, time.perf_counter()

    def advance(self, step: int, tokens: int, budget_fraction: float) -> None:
        """Call after every optimizer step."""
        self.step, self.tokens, self.budget_fraction = step, tokens, budget_fraction
        if self.progress_bar is None:  # started after the first step, so that compile time is not in the estimate
            disable = None if self.enabled else True
            self.progress_bar = tqdm(
                total=1, initial=budget_fraction, bar_format=BAR_FORMAT, disable=disable, dynamic_ncols=True
            )
            self.start_fraction, self.start_time = budget_fraction, time.perf_counter()
        self.progress_bar.update(budget_fraction - self.progress_bar.n)

    def log_training(self, metrics: dict[str, float], elapsed_seconds: float) -> MetricsRecord:
        now = time.perf_counter()
        speed = (self.tokens - self.interval_start_tokens) / (now - self.interval_start_time)
        self.interval_start_time, self.interval_start_tokens = now, self.tokens

        status = f"step {self.step:,}, loss {metrics['loss']:.3f}, batch {metrics['batch_size']}, {speed:,.0f} tok/s"
        self.progress_bar.set_description_str(status, refresh=False)
        if self.progress_bar.disable and now - self.status_line_time > STATUS_LINE_INTERVAL_SECONDS:  # not a terminal
            if fraction_per_second := (self.budget_fraction - self.start_fraction) / (now - self.start_time):
                status += f", {tqdm.format_interval((1 - self.budget_fraction) / fraction_per_second)} left"
            log_info(f"{self.budget_fraction:.0%}: {status}")
            self.status_line_time = now
        return self._write(metrics | {"tokens_per_s": round(speed, 1), "elapsed_s": round(elapsed_seconds, 3)})

    def log_evaluation(self, metrics: dict[str, float], duration_seconds: float) -> MetricsRecord:
        self.interval_start_time += duration_seconds  # tokens_per_s is the speed of training alone
        log_info(f"step {self.step:,}: " + ", ".join(f"{name} {value:.4f}" for name, value in metrics.items()))
        return self._write(metrics)

    def flush(self) -> None:
        if self.enabled:
            os.fsync(self.file.fileno())

    def state_dict(self) -> dict[str, int]:
        self.flush()  # a checkpoint must not refer to records that are not on disk
        return {"file_size": os.fstat(self.file.fileno()).st_size}

    def load_state_dict(self, state: dict[str, int]) -> None:
        """Drop the records after the checkpoint: their steps are about to run again."""
        if self.enabled and self.file.tell() > state["file_size"]:
            self.file.truncate(state["file_size"])

    def close(self) -> None:
        self.file.close()
        if self.progress_bar is not None:
            self.progress_bar.close()

    def _write(self, metrics: dict[str, float]) -> MetricsRecord:
        record = {"step": self.step} | {
            name: value if math.isfinite(value) else None for name, value in metrics.items()
        }
        self.file.write(json.dumps(record).encode() + b"\n")
        if self.wandb_logger:  # "step" is not W&B's own step, which would drop the records that a resume repeats
            self.wandb_logger.log(record | {"tokens": self.tokens})
        return record


def read_metrics(path: Path) -> Table:
    """The complete records of a run directory or a metrics file. A live or killed run may end in a partial one."""
    path = path if path.is_file() else RunLayout(path).metrics_path
    try:
        return Table(json.loads(line) for line in path.read_bytes().split(b"\n")[:-1] if line.strip())
    except (OSError, ValueError) as error:
        raise UserError(f"cannot read {path}: {error}") from None
