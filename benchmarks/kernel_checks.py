"""The Triton kernels against PyTorch: their accuracy, their time, and the loss of a training run."""

from dataclasses import asdict, replace

import torch

from benchmarks.report import Row
from benchmarks.throughput import measure_throughput
from rampbert.config import Config, load_config
from rampbert.kernels import selection
from rampbert.training.startup.backends import get_kernel_shapes
from rampbert.training.startup.resolution import create_model_config
from rampbert.utils.device import resolve_device

LOSS_TOLERANCE = 0.05


def check_kernel_accuracy(config: Config) -> list[Row]:
    """Compare each Triton kernel's output and gradients with the fp32 reference implementation."""
    device, cases = resolve_device(config.run.device), []
    shapes, dtypes = [_get_shapes(config)], [torch.float16]
    if device.type == "cuda":  # the interpreter's bf16 arithmetic is incorrect
        base = replace(shapes[0], batch_size=8)
        unaligned = replace(
            base, seq_len=77, head_count=3, head_dim=24, window_radii=(5,), use_document_mask=True, vocab_size=30_522
        )
        shapes = [base, replace(base, seq_len=512, window_radii=(None, 64)), unaligned]
        dtypes = [torch.bfloat16, torch.float16]
    for name in selection.CASE_FACTORIES:
        for shape in shapes:
            for dtype in dtypes:
                error = selection.measure_triton_error(name, shape, device, dtype)
                case = {"kernel": name, "dtype": str(dtype), "length": shape.seq_len, "relative_error": error}
                cases.append(case | {"ok": error <= selection.TOLERANCES[dtype], "shapes": asdict(shape)})
    return cases


def time_kernels(config: Config) -> list[Row]:
    """Time the forward and backward pass. On a GPU, the `torch` backend is compiled SDPA and compiled cross-entropy."""
    device, shape = resolve_device(config.run.device), _get_shapes(config)
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float16
    long_shape = replace(shape, batch_size=max(1, shape.batch_size // 4), seq_len=4 * shape.seq_len)
    cases = []
    for name, shapes in [("attention", shape), ("attention", long_shape), ("geglu", shape), ("mlm_loss", shape)]:
        seconds = selection.time_backends(name, shapes, device, dtype, config.run.compile is not False)
        times = {f"{backend}_ms": 1e3 * value for backend, value in seconds.items()}
        speedup = seconds["torch"] / seconds["triton"]
        cases.append({"kernel": name, "length": shapes.seq_len, "speedup": speedup} | times)
    return cases


def compare_backend_losses(config: Config) -> list[Row]:
    """Train a shallow model with each backend, until the loss has stopped falling steeply, and compare the losses."""
    shallow = {"model.n_layers": min(2, config.model.n_layers), "train.max_batch_size": config.train.micro_batch_size}
    config = load_config(config, shallow | {"train.max_steps": 600 if config.run.device == "cuda" else 6})
    backends = ("torch", "triton")
    runs = {backend: measure_throughput(f"rampbert-{backend}", config) for backend in backends}
    is_equal = abs(runs["torch"]["last_loss"] - runs["triton"]["last_loss"]) <= LOSS_TOLERANCE
    return [{"backend": backend} | run | {"ok": is_equal} for backend, run in runs.items()]


def _get_shapes(config: Config) -> selection.KernelShapes:
    return get_kernel_shapes(config, create_model_config(config, None, None), config.train.micro_batch_size)
