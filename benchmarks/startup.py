"""Time `python train.py` from the command to its first step, and measure its throughput after that."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.isolate import kill_process_group
from benchmarks.report import Row
from rampbert.metrics.logger import read_metrics
from rampbert.utils.run_layout import RunLayout

PROJECT_ROOT = Path(__file__).parent.parent
CACHE_VARIABLES = ("RAMPBERT_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")
POLL_INTERVAL_SECONDS = 0.05


def time_train_script(
    config_path: Path, overrides: dict[str, Any], cache_directory: Path, record_count: int, deadline: float
) -> Row:
    """Run until metrics.jsonl has `record_count` training records. An empty `cache_directory` gives a cold start."""
    environment = os.environ | {name: str(cache_directory / name.lower()) for name in CACHE_VARIABLES}
    with tempfile.TemporaryDirectory() as directory:
        run_directory = Path(directory) / "run"
        flags = [f"--{name}={value}" for name, value in (overrides | {"run.dir": run_directory}).items()]
        command = [sys.executable, str(PROJECT_ROOT / "train.py"), str(config_path), *flags]
        start_time = time.monotonic()
        with subprocess.Popen(command, env=environment, process_group=0) as process:
            try:
                _wait_for_records(process, run_directory, 1, deadline)
                first_step_seconds = time.monotonic() - start_time
                records = _wait_for_records(process, run_directory, record_count, deadline)
            finally:
                kill_process_group(process.pid)
    return {
        "first_step_s": first_step_seconds,
        "tokens_per_s": statistics.median(record["tokens_per_s"] for record in records[1:]),
        "batch_size": records[-1]["batch_size"],
        "last_loss": records[-1]["loss"],
    }


def _wait_for_records(
    process: subprocess.Popen[bytes], run_directory: Path, record_count: int, deadline: float
) -> list[Row]:
    metrics_path = RunLayout(run_directory).metrics_path
    while time.monotonic() < deadline:
        status = process.poll()
        records = [record for record in read_metrics(metrics_path) if "loss" in record] if metrics_path.exists() else []
        if len(records) >= record_count:
            return records[:record_count]
        if status is not None:
            raise RuntimeError(f"train.py exited with status {status} after {len(records)} of {record_count} records")
        time.sleep(POLL_INTERVAL_SECONDS)
    raise TimeoutError(f"train.py wrote fewer than {record_count} records before its timeout")
