# mypy: disable-error-code="no-untyped-def"
"""The Triton backend of geglu.py.

The backward pass that torch.compile generates takes twice as long: it computes both halves' gradients for each half.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from rampbert.kernels.fp8.projection import Fp8Matrix
from rampbert.kernels.fp8.quantize_triton import compute_grid, compute_tile_indices, store_quantized

ROW_TILE = {"BLOCK_M": 1, "BLOCK_N": 1024, "num_warps": 4}
FP8_FORWARD_TILE = {"BLOCK_M": 64, "BLOCK_N": 64, "num_warps": 4}
FP8_BACKWARD_TILE = {"BLOCK_M": 64, "BLOCK_N": 64, "num_warps": 8}


@triton.jit
def _compute_normal_cdf_and_pdf(x):
    """Abramowitz and Stegun's erf (7.1.26, error 1.5e-7). It needs no branch, and shares its exp with the pdf."""
    t, exponential = 1.0 / (1.0 + 0.2316418883 * tl.abs(x)), tl.exp2(-0.7213475204 * x * x)
    polynomial = 0.127414796 + t * (-0.142248368 + t * (0.7107068705 + t * (-0.7265760135 + t * 0.5307027145)))
    tail = t * polynomial * exponential
    return tl.where(x > 0, 1.0 - tail, tail), 0.3989422804 * exponential


@triton.jit
def _store(result, rows, columns, tile, in_bounds, N: tl.constexpr, IS_FP8: tl.constexpr):
    if IS_FP8:
        store_quantized(result, rows, columns, tile, in_bounds, N)
    else:
        tl.store(result + rows * N + columns, tile, in_bounds)


@triton.jit
def geglu_kernel(
    x, d_out, result, row_count,
    FFN_SIZE: tl.constexpr, IS_FP8: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """GeGLU's forward pass, or with `d_out` its backward pass. Each program handles one tile, in fp32.

    With (a, gate) the halves of a row of `x`, and cdf and pdf those of the standard normal distribution:

        out = a * cdf(a) * gate
        d_a = d_out * gate * (cdf(a) + a * pdf(a))        d_gate = d_out * a * cdf(a)

    Args:
        x: [row_count, 2 * FFN_SIZE].
        d_out: [row_count, FFN_SIZE], the output's gradient; None for the forward pass.
        result: receives the output, or the gradient of `x`. It is an Fp8Matrix if IS_FP8.
    """
    rows, columns, in_bounds = compute_tile_indices(row_count, FFN_SIZE, BLOCK_M, BLOCK_N)
    a = tl.load(x + 2 * rows * FFN_SIZE + columns, in_bounds, 0.0).to(tl.float32)
    gate = tl.load(x + (2 * rows + 1) * FFN_SIZE + columns, in_bounds, 0.0).to(tl.float32)
    cdf, pdf = _compute_normal_cdf_and_pdf(a)
    if d_out is None:
        _store(result, rows, columns, a * cdf * gate, in_bounds, FFN_SIZE, IS_FP8)
    else:
        grad_output = tl.load(d_out + rows * FFN_SIZE + columns, in_bounds, 0.0).to(tl.float32)
        _store(result, rows, columns, grad_output * gate * (cdf + a * pdf), in_bounds, 2 * FFN_SIZE, IS_FP8)
        _store(result, rows, columns + FFN_SIZE, grad_output * a * cdf, in_bounds, 2 * FFN_SIZE, IS_FP8)


def launch_geglu[Result: (Tensor, Fp8Matrix)](x: Tensor, d_out: Tensor | None, result: Result) -> Result:
    row_count, ffn_size, is_fp8 = x.shape[:-1].numel(), x.size(-1) // 2, isinstance(result, Fp8Matrix)
    tile = (FP8_FORWARD_TILE if d_out is None else FP8_BACKWARD_TILE) if is_fp8 else ROW_TILE
    tensors = x.contiguous(), None if d_out is None else d_out.contiguous(), tuple(result) if is_fp8 else result
    launch = geglu_kernel[compute_grid(row_count, ffn_size, tile)]
    launch(*tensors, row_count, ffn_size, is_fp8, enable_fp_fusion=True, **tile)
    return result


def _allocate_output(x: Tensor) -> Tensor:
    return x.new_empty(*x.shape[:-1], x.size(-1) // 2)


@torch.library.custom_op("rampbert::geglu", mutates_args=())
def _forward(x: Tensor) -> Tensor:
    return launch_geglu(x, None, _allocate_output(x))


@torch.library.custom_op("rampbert::geglu_backward", mutates_args=())
def _backward(x: Tensor, d_out: Tensor) -> Tensor:
    return launch_geglu(x, d_out, x.new_empty(x.shape))


def _setup_context(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


_forward.register_fake(_allocate_output)
_backward.register_fake(lambda x, _: x.new_empty(x.shape))
_forward.register_autograd(lambda ctx, d_out: _backward(*ctx.saved_tensors, d_out), setup_context=_setup_context)
