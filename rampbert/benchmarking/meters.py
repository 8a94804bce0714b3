"""Device measurements: synchronized time, peak matmul FLOP/s, peak memory and energy."""

import resource
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch

POWERCAP_DIRECTORY = Path("/sys/class/powercap")
type EnergyMeter = Callable[[], float]  # returns the joules consumed since the previous call


def read_synchronized_time(device: torch.device) -> float:
    """Return `time.perf_counter()` once the work queued on `device` has finished."""
    torch.get_device_module(device).synchronize(device)
    return time.perf_counter()


def measure_matmul_peak(device: torch.device, dtype: torch.dtype) -> float:
    """Return the best FLOP/s of a large matmul. This is lower than the peak in a GPU's data sheet."""
    size = 8192 if device.type == "cuda" else 256 if dtype == torch.float16 else 2048  # most CPUs emulate fp16
    matrix = torch.randn(size, size, device=device, dtype=dtype)
    output, durations = torch.empty_like(matrix), []
    for _ in range(10):
        start_time = read_synchronized_time(device)
        torch.mm(matrix, matrix, out=output)
        durations.append(read_synchronized_time(device) - start_time)
    return 2 * size**3 / min(durations)


def get_peak_memory(device: torch.device) -> int:
    """Return the peak bytes allocated for tensors on a GPU, or the process's peak RSS on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def create_energy_meter(device: torch.device) -> EnergyMeter | None:
    """Return an NVML meter for a GPU or a RAPL meter for a CPU; None if the counter is missing or unreadable."""
    return _create_nvml_meter(device) if device.type == "cuda" else _create_rapl_meter()


def _create_nvml_meter(device: torch.device) -> EnergyMeter | None:
    try:
        import pynvml
    except ImportError:
        return None
    try:
        pynvml.nvmlInit()
        # By UUID: CUDA_VISIBLE_DEVICES renumbers the devices for torch, and not for NVML.
        handle = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties(device).uuid}")
        return _create_counter_meter(lambda: pynvml.nvmlDeviceGetTotalEnergyConsumption(handle), 1e-3, 2**64)
    except pynvml.NVMLError:
        return None


def _create_rapl_meter() -> EnergyMeter | None:
    """Sum the CPU package zones only, because they already include their subzones."""

    def create_zone_meter(zone: Path) -> EnergyMeter:
        modulus = int((zone / "max_energy_range_uj").read_text())
        return _create_counter_meter(lambda: int((zone / "energy_uj").read_text()), 1e-6, modulus)

    try:
        zones = POWERCAP_DIRECTORY.glob("intel-rapl:*")
        meters = [create_zone_meter(zone) for zone in zones if (zone / "name").read_text().startswith("package")]
    except OSError:
        return None
    return (lambda: sum(meter() for meter in meters)) if meters else None


def _create_counter_meter(read_counter: Callable[[], int], joules_per_unit: float, modulus: int) -> EnergyMeter:
    current = read_counter()

    def read_joules() -> float:
        nonlocal current
        previous, current = current, read_counter()
        return (current - previous) % modulus * joules_per_unit

    return read_joules
