"""Find the device and its best precision, and set torch up for it."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Literal

import torch

from rampbert.utils.errors import OutOfMemoryError, UserError
from rampbert.utils.malloc import keep_freed_memory

type Precision = Literal["fp32", "bf16", "fp16", "fp8"]


def resolve_device(name: str) -> torch.device:
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0)]
    if gpus and name in ("auto", "cuda"):
        name = f"cuda:{os.environ.get('LOCAL_RANK') or torch.cuda.current_device()}"
    if name not in ("auto", "cpu", *gpus):
        raise UserError(f"run.device is {name}, but this machine has only {', '.join(['cpu', *gpus])}")
    if name in gpus:
        _check_gpu_runs_kernels(name)
    return torch.device("cpu" if name == "auto" else name)


def _check_gpu_runs_kernels(device: str) -> None:
    """torch reports a GPU as available even if its build has no code for that architecture."""
    try:
        torch.ones(1, device=device).item()
    except RuntimeError as error:
        major, minor = torch.cuda.get_device_capability(device)
        raise UserError(
            f"torch {torch.__version__} cannot run on {torch.cuda.get_device_name(device)} (sm_{major}{minor}): "
            f"{str(error).splitlines()[0]}. It is built for {', '.join(torch.cuda.get_arch_list())}; install a build "
            "for this GPU, or set run.device=cpu"
        ) from None


def get_best_precision(device: torch.device) -> Precision:
    if device.type == "cuda":
        return "bf16" if torch.cuda.get_device_capability(device) >= (8, 0) else "fp16"
    # Without these instructions bf16 is emulated, and slower than fp32.
    capabilities = torch.cpu.get_capabilities()
    native = any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
    return "bf16" if native and torch.backends.mkldnn.is_available() else "fp32"


@contextmanager
def configure_torch(device: torch.device, deterministic: bool = False) -> Iterator[None]:
    """Set torch's global state for one run, and restore the caller's afterwards. Explains out-of-memory errors."""
    with ExitStack() as exit_stack:
        exit_stack.enter_context(torch.random.fork_rng([device] if device.type == "cuda" else []))
        exit_stack.enter_context(torch.enable_grad())
        if device.type == "cuda":
            exit_stack.enter_context(torch.cuda.device(device))
        else:
            keep_freed_memory(True)
            exit_stack.callback(keep_freed_memory, False)
        if deterministic and not torch.are_deterministic_algorithms_enabled():
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            torch.use_deterministic_algorithms(True)
            exit_stack.callback(torch.use_deterministic_algorithms, False)
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            cause = error.__cause__ or error  # a pipeline stage wraps its errors
            if not isinstance(cause, torch.OutOfMemoryError | MemoryError) and "DefaultCPUAllocator" not in str(cause):
                raise
            raise OutOfMemoryError(
                f"{device} ran out of memory. Lower run.max_rows_per_pass or set run.recompute=true, which do not "
                "change the result"
            ) from error
