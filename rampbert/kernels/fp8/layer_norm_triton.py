# mypy: disable-error-code="no-untyped-def"
"""The Triton backend of layer_norm.py.

Arguments:
    x, addend, total, d_normalized, d_residual, d_x: [row_count, D], contiguous.
    weight: [D] in fp32.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rampbert.kernels.fp8.projection import Fp8Matrix
from rampbert.kernels.fp8.quantize_triton import store_quantized

FORWARD_TILE = {"BLOCK_M": 32, "BLOCK_N": 128, "num_warps": 8}
BACKWARD_TILE = {"BLOCK_M": 2, "TILE_COUNT": 16, "num_warps": 4}


@triton.jit
def norm_forward_kernel(
    x, addend, weight, total, target, row_count,
    D: tl.constexpr, EPS: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """Write `x + addend` to `total`, which is `x` if `addend` is None, and its norm to the Fp8Matrix `target`.

    The transposed store needs more rows than registers can hold whole. So a program loops over its BLOCK_M rows twice:
    for their moments, and then from the cache to normalize them.
    """
    rows = (tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]).to(tl.int64)
    row_sum, square_sum = tl.zeros([BLOCK_M], tl.float32), tl.zeros([BLOCK_M], tl.float32)
    for start in range(0, D, BLOCK_N):
        columns = start + tl.arange(0, BLOCK_N)[None, :]
        offsets, in_bounds = rows * D + columns, (rows < row_count) & (columns < D)
        tile = tl.load(x + offsets, in_bounds, 0.0)
        if addend is not None:
            tile = (tile.to(tl.float32) + tl.load(addend + offsets, in_bounds, 0.0).to(tl.float32)).to(tile.dtype)
            tl.store(total + offsets, tile, in_bounds)
        values = tile.to(tl.float32)
        row_sum += tl.sum(values, 1)
        square_sum += tl.sum(values * values, 1)
    mean = row_sum / D
    inverse_std = tl.rsqrt(tl.maximum(square_sum / D - mean * mean, 0.0) + EPS)
    tl.debug_barrier()  # a thread may read the part of `total` that another wrote

    for chunk in range(0, D, BLOCK_N):
        columns = chunk + tl.arange(0, BLOCK_N)[None, :]
        in_bounds = (rows < row_count) & (columns < D)
        centered = tl.load(total + rows * D + columns, in_bounds, 0.0).to(tl.float32) - mean[:, None]
        normalized = centered * inverse_std[:, None] * tl.load(weight + columns, columns < D, 0.0)
        store_quantized(target, rows, columns, normalized, in_bounds, D)


@triton.jit
def norm_backward_kernel(
    x, weight, d_normalized, d_residual, d_x, d_weight_parts, row_count,
    D: tl.constexpr, EPS: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, TILE_COUNT: tl.constexpr,
):  # fmt: skip
    """Write TILE_COUNT tiles of `d_x`, and their part of the weight's gradient to a row of `d_weight_parts`.

    A tile holds whole rows. With z the standardized `x`, g = d_normalized * weight, and means over a row:

        d_x = (g - mean(g) - z * mean(g * z)) / std + d_residual        d_weight = sum over rows of d_normalized * z
    """
    columns = tl.arange(0, BLOCK_N)[None, :]
    gain = tl.load(weight + columns, columns < D, 0.0)
    d_weight = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for index in range(TILE_COUNT):
        rows = (tl.program_id(0) * TILE_COUNT + index) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
        offsets, in_bounds = rows.to(tl.int64) * D + columns, (rows < row_count) & (columns < D)
        tile = tl.load(x + offsets, in_bounds, 0.0).to(tl.float32)
        d_out = tl.load(d_normalized + offsets, in_bounds, 0.0).to(tl.float32)
        residual = tl.load(d_residual + offsets, in_bounds, 0.0).to(tl.float32)
        centered = tl.where(columns < D, tile - tl.sum(tile, 1, keep_dims=True) / D, 0.0)
        inverse_std = tl.rsqrt(tl.sum(centered * centered, 1, keep_dims=True) / D + EPS)
        z, g = centered * inverse_std, d_out * gain
        projected = g - tl.sum(g, 1, keep_dims=True) / D - z * (tl.sum(g * z, 1, keep_dims=True) / D)
        tl.store(d_x + offsets, projected * inverse_std + residual, in_bounds)
        d_weight += d_out * z
    tl.store(d_weight_parts + tl.program_id(0) * D + columns, tl.sum(d_weight, 0, keep_dims=True), columns < D)


def launch_forward(x: Tensor, addend: Tensor | None, weight: Tensor, eps: float, target: Fp8Matrix) -> Tensor:
    x = x.contiguous()
    total, addend = (x, None) if addend is None else (torch.empty_like(x), addend.contiguous())
    launch = norm_forward_kernel[(triton.cdiv(len(x), FORWARD_TILE["BLOCK_M"]),)]
    launch(x, addend, weight, total, tuple(target), *x.shape, eps, enable_fp_fusion=True, **FORWARD_TILE)
    return total


def launch_backward(
    x: Tensor, weight: Tensor, eps: float, d_normalized: Tensor, d_residual: Tensor
) -> tuple[Tensor, Tensor]:
    program_count = triton.cdiv(len(x), BACKWARD_TILE["BLOCK_M"] * BACKWARD_TILE["TILE_COUNT"])
    d_x, d_weight_parts = x.new_empty(x.shape), weight.new_empty(program_count, len(weight))
    tensors = x.contiguous(), weight, d_normalized.contiguous(), d_residual.contiguous(), d_x, d_weight_parts
    config = BACKWARD_TILE | {"BLOCK_N": triton.next_power_of_2(len(weight)), "enable_fp_fusion": True}
    norm_backward_kernel[(program_count,)](*tensors, *x.shape, eps, **config)
    return d_x, d_weight_parts.sum(0)
