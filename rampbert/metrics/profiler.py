"""`run.profile_steps`: a torch.profiler trace of a step, and a table of its most expensive operations."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from rampbert.utils.logging import log_info

TABLE_ROW_COUNT = 20


@contextmanager
def profile_step(trace_path: Path, device: torch.device) -> Iterator[None]:
    with torch.profiler.profile(record_shapes=True, acc_events=True) as profile:
        yield
        torch.get_device_module(device).synchronize(device)
    trace_path.parent.mkdir(exist_ok=True)
    profile.export_chrome_trace(str(trace_path))
    sort_key = "self_cpu_time_total" if device.type == "cpu" else "self_device_time_total"
    for line in profile.key_averages().table(sort_by=sort_key, row_limit=TABLE_ROW_COUNT).splitlines():
        log_info(line)
    log_info(f"the trace is in {trace_path}")
