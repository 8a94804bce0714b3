"""`run.kernels=auto`: check each Triton kernel against PyTorch on the run's shapes, time both, and use the faster."""

import os
import statistics
import timeit
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rampbert.kernels.attention import attention, compute_rope_table
from rampbert.kernels.dispatch import OPERATIONS, Backend, register_triton_operators
from rampbert.kernels.geglu import geglu
from rampbert.kernels.mlm_loss import mlm_loss
from rampbert.utils.errors import UserError
from rampbert.utils.filesystem import compute_json_hash, get_cache_directory, read_json, write_json
from rampbert.utils.logging import log_info

# The largest accepted norm(actual - expected) / norm(expected): a few rounding errors of each dtype.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}


@dataclass(frozen=True)
class KernelShapes:
    """The sizes and options with which one forward pass calls the fused operations."""

    batch_size: int
    seq_len: int
    head_count: int
    head_dim: int
    window_radii: tuple[int | None, ...]  # one for each layer
    use_rope: bool
    attention_dropout: float
    predictions_per_seq: int
    vocab_size: int
    gated_ffn_size: int  # 0 if the feed-forward layer is not gated
    use_document_mask: bool = False


# Each case is a dispatch function and its differentiable inputs. Its other arguments, except `backend`, are bound.
type Cases = list[tuple[Callable[..., Tensor], list[Tensor]]]


def select_kernels(
    setting: str, shapes: KernelShapes, device: torch.device, dtype: torch.dtype, compiled: bool
) -> dict[str, Backend]:
    """The backend of each operation, given `setting`, the value of `run.kernels`."""
    if setting == "triton":
        return dict.fromkeys(OPERATIONS, "triton")
    if setting == "torch" or device.type != "cuda" or find_spec("triton") is None:
        return dict.fromkeys(OPERATIONS, "torch")
    return select_fastest_correct_kernels(shapes, device, dtype, compiled)


def check_kernel_setting(setting: str, device: torch.device, dtype: torch.dtype) -> None:
    """Raise UserError if `setting`, the value of `run.kernels`, requires Triton where it cannot run."""
    if setting != "triton":
        return
    if find_spec("triton") is None:
        raise UserError("run.kernels=triton needs the triton package")
    if device.type != "cuda" and (os.environ.get("TRITON_INTERPRET") != "1" or dtype == torch.bfloat16):
        raise UserError("run.kernels=triton needs a GPU; or TRITON_INTERPRET=1, with run.precision fp32 or fp16")


def select_fastest_correct_kernels(
    shapes: KernelShapes, device: torch.device, dtype: torch.dtype, compiled: bool
) -> dict[str, Backend]:
    """Evaluate each operation that the model uses, and log and return its backend. The results are cached on disk."""
    device_name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    sources = [path.read_text(encoding="utf-8") for path in sorted(Path(__file__).parent.rglob("*.py"))]
    cache_key = [asdict(shapes), device_name, str(dtype), compiled, torch.__version__, version("triton"), sources]
    cache_path = get_cache_directory() / "kernels" / f"{compute_json_hash(cache_key)}.json"
    if cache_path.exists():
        results = read_json(cache_path)
    else:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            operations = [name for name in CASE_FACTORIES if name != "geglu" or shapes.gated_ffn_size]
            results = {name: evaluate_kernel(name, shapes, device, dtype, compiled) for name in operations}
        if not any(result.get("failed") for result in results.values()):  # a failure may be transient
            write_json(cache_path, results)
    for name, result in results.items():
        log_info(f"{name}: {result['backend']} ({result['reason']})")
    return {name: result["backend"] for name, result in results.items()}


def evaluate_kernel(
    operation: str, shapes: KernelShapes, device: torch.device, dtype: torch.dtype, compiled: bool
) -> dict[str, Any]:
    """Return the "backend" to use for `operation`, the "reason", and "failed" if the evaluation raised an exception."""
    try:
        if not (error := measure_triton_error(operation, shapes, device, dtype)) <= TOLERANCES[dtype]:
            return {"backend": "torch", "reason": f"the Triton kernel has a relative error of {error:.1e}"}
        seconds = time_backends(operation, shapes, device, dtype, compiled)
    except Exception as exception:  # whatever breaks a kernel on this GPU, the PyTorch backend can still train
        return {"backend": "torch", "reason": f"the kernel evaluation failed: {exception!r:.200}", "failed": True}
    reason = ", ".join(f"{backend} {1000 * value:.2f} ms" for backend, value in seconds.items())
    return {"backend": min(seconds, key=seconds.__getitem__), "reason": reason}


def measure_triton_error(operation: str, shapes: KernelShapes, device: torch.device, dtype: torch.dtype) -> float:
    """The largest relative error of the Triton backend's output and gradients, against PyTorch in fp32."""
    cases = CASE_FACTORIES[operation](shapes, device, dtype, 0.0)
    return torch.stack([_measure_error(*case) for case in cases]).max().item()


def time_backends(
    operation: str, shapes: KernelShapes, device: torch.device, dtype: torch.dtype, compiled: bool
) -> dict[Backend, float]:
    """The seconds that each backend takes for the forward and backward pass of `operation`."""
    cases = CASE_FACTORIES[operation](shapes, device, dtype, shapes.attention_dropout)
    return {backend: sum(_time_case(backend, *case, compiled) for case in cases) for backend in ("torch", "triton")}


def _make_attention_cases(shapes: KernelShapes, device: torch.device, dtype: torch.dtype, dropout: float) -> Cases:
    batch_size, seq_len = shapes.batch_size, shapes.seq_len
    qkv = torch.randn(batch_size, seq_len, 3, shapes.head_count, shapes.head_dim, device=device, dtype=dtype)
    rope = compute_rope_table(seq_len, shapes.head_dim, 10_000.0, device) if shapes.use_rope else None
    boundaries = torch.rand(batch_size, seq_len, device=device) < 0.02
    op = partial(attention, rope=rope, document_ids=boundaries.cumsum(1).int() if shapes.use_document_mask else None)
    return [(partial(op, window_radius=radius, dropout=dropout), [qkv]) for radius in set(shapes.window_radii)]


def _make_geglu_cases(shapes: KernelShapes, device: torch.device, dtype: torch.dtype, dropout: float) -> Cases:
    return [
        (geglu, [torch.randn(shapes.batch_size, shapes.seq_len, 2 * shapes.gated_ffn_size, device=device, dtype=dtype)])
    ]


def _make_mlm_loss_cases(shapes: KernelShapes, device: torch.device, dtype: torch.dtype, dropout: float) -> Cases:
    d_model, label_count = shapes.head_count * shapes.head_dim, shapes.batch_size * shapes.predictions_per_seq
    sizes = [(label_count, d_model), (shapes.vocab_size, d_model), (shapes.vocab_size,)]
    labels = torch.randint(shapes.vocab_size, (label_count,), device=device)
    labels[1::7] = -100
    inputs = [(torch.randn(size, device=device) * d_model**-0.25).to(dtype) for size in sizes]
    return [(partial(mlm_loss, labels=labels), inputs)]


CASE_FACTORIES = {"attention": _make_attention_cases, "geglu": _make_geglu_cases, "mlm_loss": _make_mlm_loss_cases}


def _run_forward_backward(op: Callable[..., Tensor], inputs: list[Tensor], timed: bool = False) -> list[Tensor]:
    """The output of `op`, and the gradient of each input."""
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    output = op(*leaves)
    d_out = output.detach() if timed else output.detach().cos()
    return [output, *torch.autograd.grad(output, leaves, d_out if output.ndim else None)]


def _measure_error(op: Callable[..., Tensor], inputs: list[Tensor]) -> Tensor:
    register_triton_operators()
    expected = _run_forward_backward(op, [tensor.float() for tensor in inputs])
    actual = _run_forward_backward(partial(op, backend="triton"), inputs)
    return torch.stack([(a.float() - e).norm() / e.norm() for a, e in zip(actual, expected, strict=True)]).max()


def _time_case(backend: Backend, op: Callable[..., Tensor], inputs: list[Tensor], compiled: bool) -> float:
    register_triton_operators()
    op = partial(op, backend=backend)
    op = torch.compile(op, dynamic=False) if compiled else op
    run = partial(_run_forward_backward, op, inputs, timed=True)
    timer = _time_on_gpu if inputs[0].is_cuda else timeit.timeit
    return statistics.median_low(timer(run, number=10) for _ in range(4)) / 10  # the first sample includes compilation


def _time_on_gpu(run: Callable[[], object], number: int) -> float:
    """GPU seconds for `number` calls, without launch overhead: it can exceed a kernel's time, but a step hides it."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(10**8)  # occupies the GPU for this many clock cycles, while the launches queue up
    start.record()
    for _ in range(number):
        run()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1000
