"""How a run executes on this machine: its device, precision, compilation, CUDA graph and ranks."""

import os
import shutil
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import torch

from rampbert.config import RunConfig
from rampbert.data.masking import Batch
from rampbert.distributed.context import DistributedContext
from rampbert.kernels.selection import check_kernel_setting
from rampbert.utils.device import Precision, get_best_precision, resolve_device
from rampbert.utils.errors import UserError
from rampbert.utils.logging import log_info

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16, "fp8": torch.bfloat16}
MIN_FP8_CAPABILITY = 8, 9
MAX_UNCOMPILED_MINUTES = 3  # in a shorter run, compiling takes more time than it saves


@dataclass(frozen=True)
class Runtime:
    """The `run` section's settings, with each `auto` resolved."""

    device: torch.device
    precision: Precision = "fp32"
    compiled: bool = False
    use_cuda_graph: bool = False
    distributed: DistributedContext = field(default_factory=DistributedContext)
    cuda_graph_conflict: str | None = None  # the setting that turned the graph off

    @property
    def dtype(self) -> torch.dtype:
        """The autocast dtype."""
        return DTYPES[self.precision]

    @property
    def gpu_name(self) -> str | None:
        return torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else None

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, self.dtype, enabled=self.precision != "fp32")

    def move_to_device(self, batch: Batch) -> Batch:
        if self.device.type == "cuda":  # a copy from pageable memory would make the host wait
            batch = {name: tensor.pin_memory() if tensor.is_cpu else tensor for name, tensor in batch.items()}
        return {name: tensor.to(self.device, non_blocking=True) for name, tensor in batch.items()}

    def __str__(self) -> str:
        layout = self.distributed.layout
        ranks = f"{layout.world_size} ranks ({layout}) on " if layout.world_size > 1 else ""
        graph = ", CUDA graph" if self.use_cuda_graph else ""
        graph += f", no CUDA graph with {self.cuda_graph_conflict}" if self.cuda_graph_conflict else ""
        return f"{ranks}{self.device}, {self.precision}, {'compiled' if self.compiled else 'uncompiled'}{graph}"


def resolve_runtime(
    config: RunConfig, max_minutes: float | None = None, distributed: DistributedContext | None = None
) -> Runtime:
    device, distributed = resolve_device(config.device), distributed or DistributedContext()
    precision = get_best_precision(device) if config.precision == "auto" else config.precision
    if precision == "fp8" and device.type == "cuda" and torch.cuda.get_device_capability(device) < MIN_FP8_CAPABILITY:
        raise UserError(
            f"run.precision=fp8 needs an Ada, Hopper or later GPU, not {torch.cuda.get_device_name(device)}"
        )
    check_kernel_setting(config.kernels, device, DTYPES[precision])
    is_short_run = max_minutes is not None and max_minutes <= MAX_UNCOMPILED_MINUTES
    compiled = (not is_short_run if config.compile is None else config.compile) and _can_compile(device)
    use_cuda_graph = config.cuda_graph and device.type == "cuda"
    conflicts = {
        "run.recompute": config.recompute,
        "run.deterministic": config.deterministic,
        "run.parallel=fsdp": distributed.layout.fsdp,
        "run.tensor_parallel_size": distributed.layout.tensor_size > 1,
        "run.pipeline_parallel_size": distributed.layout.pipeline_size > 1,
    }
    conflict = next((name for name, is_set in conflicts.items() if is_set and use_cuda_graph), None)
    return Runtime(device, precision, compiled, use_cuda_graph and not conflict, distributed, conflict)


def _can_compile(device: torch.device) -> bool:
    compiler = os.environ.get("CXX", "g++")
    if shutil.which(compiler) is None:
        log_info(f"torch.compile is disabled, which slows the run: found no C++ compiler ({compiler})")
        return False
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (7, 0):
        log_info("torch.compile is disabled, which slows the run: it needs a GPU of compute capability 7.0")
        return False
    return True
