# mypy: disable-error-code="no-untyped-def"
"""The Triton backend of `write_logit_gradient`."""

import triton
import triton.language as tl
from torch import Tensor

from rampbert.kernels.fp8.projection import Fp8Matrix
from rampbert.kernels.fp8.quantize_triton import compute_grid, compute_tile_indices, store_quantized

TILE = {"BLOCK_M": 64, "BLOCK_N": 128, "num_warps": 8}


@triton.jit
def logit_gradient_kernel(
    logits, labels, logsumexp, d_loss, target, d_bias_parts, row_count, row_stride,
    VOCAB_SIZE: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """Write one tile of the gradient to the Fp8Matrix `target`, and its column sums to `d_bias_parts`.

    Args:
        logits: [row_count, VOCAB_SIZE], with rows `row_stride` elements apart.
        labels, logsumexp: [row_count].
        d_bias_parts: [row_count / BLOCK_M, VOCAB_SIZE] in fp32.
    """
    rows, columns, in_bounds = compute_tile_indices(row_count, VOCAB_SIZE, BLOCK_M, BLOCK_N)
    label = tl.load(labels + rows, rows < row_count, -1).to(tl.int32)
    tile = tl.load(logits + rows * row_stride + columns, in_bounds, -float("inf")).to(tl.float32)
    probs = tl.exp(tile - tl.load(logsumexp + rows, rows < row_count, 0.0))
    gradient = tl.where(label >= 0, tl.where(columns == label, probs - 1.0, probs) * tl.load(d_loss), 0.0)
    store_quantized(target, rows, columns, gradient, in_bounds, VOCAB_SIZE)
    part = tl.program_id(0) // ((VOCAB_SIZE + BLOCK_N - 1) // BLOCK_N)
    tl.store(d_bias_parts + part * VOCAB_SIZE + columns, tl.sum(gradient, 0, keep_dims=True), columns < VOCAB_SIZE)


def launch_logit_gradient(
    logits: Tensor, labels: Tensor, logsumexp: Tensor, d_loss: Tensor, target: Fp8Matrix
) -> Tensor:
    row_count, vocab_size = logits.shape
    d_bias_parts = logsumexp.new_empty(triton.cdiv(row_count, TILE["BLOCK_M"]), vocab_size)
    tensors = logits, labels.contiguous(), logsumexp, d_loss, tuple(target), d_bias_parts
    launch = logit_gradient_kernel[compute_grid(row_count, vocab_size, TILE)]
    launch(*tensors, row_count, logits.stride(0), vocab_size, enable_fp_fusion=True, **TILE)
    return d_bias_parts.sum(0)
