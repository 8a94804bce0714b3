# mypy: disable-error-code="no-untyped-def, annotation-unchecked"
"""The Triton backend of `quantize`, and the device function with which any kernel writes an Fp8Matrix.

A separate cast is another pass over memory, which at width 768 costs about what the faster matmul saves. So the norm,
GeGLU, attention and cross-entropy kernels call `store_quantized` on the tiles that they hold in registers.
"""

import triton
import triton.language as tl
from torch import Tensor

from rampbert.kernels.fp8 import projection

SCALE, AMAX = tl.constexpr(projection.SCALE), tl.constexpr(projection.AMAX)
ALIGNMENT = tl.constexpr(projection.ALIGNMENT)
TILE = {"BLOCK_M": 64, "BLOCK_N": 64, "num_warps": 4}  # square, so that both layouts' stores are coalesced


@triton.jit
def compute_tile_indices(row_count, N: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):
    """This program's rows [BLOCK_M, 1] and columns [1, BLOCK_N] of a [row_count, N] matrix, and their bounds mask."""
    TILES_PER_ROW: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    rows = tl.program_id(0) // TILES_PER_ROW * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    columns = tl.program_id(0) % TILES_PER_ROW * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    return rows.to(tl.int64), columns, (rows < row_count) & (columns < N)  # a matrix may hold over 2**31 elements


def compute_grid(row_count: int, column_count: int, tile: dict[str, int]) -> tuple[int]:
    """The launch grid of a kernel that calls `compute_tile_indices`."""
    return (triton.cdiv(row_count, tile["BLOCK_M"]) * triton.cdiv(column_count, tile["BLOCK_N"]),)


@triton.jit
def store_quantized(target, rows, columns, tile, in_bounds, N: tl.constexpr):
    """Quantize the fp32 `tile`, store it in both layouts of the Fp8Matrix `target` [M, N], and raise its amax.

    `rows`, in int64, and `columns` broadcast to the shape of `tile`, which must be 0 outside `in_bounds`.
    """
    data, transposed, scaling, row_count = target
    quantized = (tile * tl.load(scaling + SCALE)).to(data.dtype.element_ty)  # the GPU's cast saturates, and keeps NaN
    amax = tl.max(tl.abs(tile))
    tl.store(data + rows * ((N + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT) + columns, quantized, in_bounds)
    padded_row_count = (row_count + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT
    tl.store(transposed + columns.to(tl.int64) * padded_row_count + rows, quantized, in_bounds)
    # Non-negative floats order like their bits, and a maximum does not depend on the order of the programs.
    tl.atomic_max((scaling + AMAX).to(tl.pointer_type(tl.int32)), amax.to(tl.int32, bitcast=True), sem="relaxed")


@triton.jit
def quantize_kernel(x, target, row_count, N: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):
    rows, columns, in_bounds = compute_tile_indices(row_count, N, BLOCK_M, BLOCK_N)
    tile = tl.load(x + rows * N + columns, in_bounds, 0.0).to(tl.float32)
    store_quantized(target, rows, columns, tile, in_bounds, N)


def launch_quantize(x: Tensor, target: projection.Fp8Matrix) -> None:
    row_count, column_count = x.shape
    launch = quantize_kernel[compute_grid(row_count, column_count, TILE)]
    launch(x.contiguous(), tuple(target), row_count, column_count, enable_fp_fusion=True, **TILE)
