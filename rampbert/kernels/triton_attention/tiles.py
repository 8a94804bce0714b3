# mypy: disable-error-code="no-untyped-def, annotation-unchecked"
"""Device functions that the attention kernels share, and the arguments that those kernels have in common.

Tensors, all contiguous. An optional one that is None removes its code at compile time.
    qkv, d_qkv: [B, T, 3, H, D], the packed queries, keys and values, and their gradient.
    rope: [2, T, D / 2], cosines and sines; optional.
    key_mask: [B, T], false at padding; optional.
    document_ids: [B, T], a token attends only to tokens with its own id; optional.
    out, d_out: [B, T, H, D], the attention output and its gradient.
    fp8: an Fp8Matrix with B * T rows, which receives `out` or `d_qkv`; optional. With it, that tensor is optional too.
    logsumexp: [B, H, T] in fp32, log2 of each query's softmax denominator, saved for the backward pass.

Compile-time constants, because a run's shapes never change:
    T, H, D: the sequence length, the number of heads, and the head dimension.
    BLOCK_D: D rounded up to a power of two, which is the number of columns in a tile.
    WINDOW_RADIUS: the largest distance between a query and a key that it attends to; None for global attention.
    EVEN_SEQ_LEN: T is a multiple of the block size, so token indices need no bounds checks.

`batch_head` is the flat index `batch * H + head`. Scores are multiplied by log2(e), so that the softmax can use the
GPU's native exp2.
"""

import triton
import triton.language as tl

from rampbert.kernels.fp8.quantize_triton import store_quantized

LOG2_E = tl.constexpr(1.4426950408889634)
INITIAL_ROW_MAX = tl.constexpr(-1e30)  # finite, so that a fully masked query gives 0 and not NaN


@triton.jit
def _compute_channels(D: tl.constexpr, BLOCK_D: tl.constexpr):
    """The channel index of each tile column, [1, BLOCK_D]; at least D in padding columns.

    Each half of the head is padded separately, so that RoPE's channel pairs are always BLOCK_D / 2 columns apart.
    """
    columns = tl.arange(0, BLOCK_D)
    if D != BLOCK_D:
        index_in_half = columns % (BLOCK_D // 2)
        columns = tl.where(index_in_half < (D + 1) // 2, columns // (BLOCK_D // 2) * ((D + 1) // 2) + index_in_half, D)
    return columns[None, :]


@triton.jit
def load_tile(base, rows, stride, T: tl.constexpr, D: tl.constexpr, BLOCK_D: tl.constexpr, EVEN_SEQ_LEN: tl.constexpr):
    """Load one head's channels at the token indices `rows`, as [len(rows), BLOCK_D], with zeros out of bounds.

    `base` points to that head at token 0, and consecutive tokens are `stride` elements apart.
    """
    pointers = base + rows[:, None] * stride + _compute_channels(D, BLOCK_D)
    if EVEN_SEQ_LEN and D == BLOCK_D:
        return tl.load(pointers)
    else:
        return tl.load(pointers, mask=(rows[:, None] < T) & (_compute_channels(D, BLOCK_D) < D), other=0.0)


@triton.jit
def store_tile(base, rows, stride, tile, T: tl.constexpr, D: tl.constexpr):
    """Store the in-bounds part of `tile` [len(rows), BLOCK_D] in the dtype of `base`, addressed as in `load_tile`."""
    channels = _compute_channels(D, tile.shape[1])
    in_bounds = (rows[:, None] < T) & (channels < D)
    tl.store(base + rows[:, None] * stride + channels, tile.to(base.dtype.element_ty), mask=in_bounds)


@triton.jit
def store_head(
    result, fp8, batch_head, PART: tl.constexpr, PART_COUNT: tl.constexpr, rows, tile,
    T: tl.constexpr, H: tl.constexpr, D: tl.constexpr,
):  # fmt: skip
    """Store one head's `tile` at index PART of `result` [B, T, PART_COUNT, H, D], and of `fp8`. Either may be None."""
    WIDTH: tl.constexpr = PART_COUNT * H * D
    first_row, first_column = (batch_head // H).to(tl.int64) * T, (PART * H + (batch_head % H).to(tl.int32)) * D
    if result is not None:
        store_tile(result + (first_row * WIDTH + first_column), rows, WIDTH, tile, T, D)
    if fp8 is not None:
        channels = _compute_channels(D, tile.shape[1])
        in_bounds = (rows[:, None] < T) & (channels < D)
        store_quantized(fp8, first_row + rows[:, None], first_column + channels, tile, in_bounds, WIDTH)


@triton.jit
def load_cos_sin(rope, rows, T: tl.constexpr, D: tl.constexpr, BLOCK_D: tl.constexpr):
    """RoPE's cosines and sines, each [len(rows), BLOCK_D / 2]. Without `rope`, placeholders that are never read."""
    cos, sin = 1.0, 0.0
    if rope is not None:
        columns = tl.arange(0, BLOCK_D // 2)[None, :]
        pointers, in_bounds = rope + rows[:, None] * (D // 2) + columns, (rows[:, None] < T) & (columns < D // 2)
        cos, sin = tl.load(pointers, in_bounds, 0.0), tl.load(pointers + T * (D // 2), in_bounds, 0.0)
    return cos, sin


@triton.jit
def apply_rope(tile, rope, cos, sin):
    """Rotate the halves (x, y) of each row of `tile` to (x cos - y sin, y cos + x sin), in fp32.

    With `sin` negated this is the inverse rotation, which is also the backward pass. Without `rope` it is the identity.
    """
    if rope is not None:
        ROWS: tl.constexpr = tile.shape[0]
        HALF: tl.constexpr = tile.shape[1] // 2
        x, y = tile.to(tl.float32).reshape(ROWS, 2, HALF).permute(0, 2, 1).split()
        tile = tl.join(x * cos - y * sin, y * cos + x * sin).permute(0, 2, 1).reshape(ROWS, 2 * HALF).to(tile.dtype)
    return tile


@triton.jit
def compute_offsets(batch_head, T: tl.constexpr, H: tl.constexpr, D: tl.constexpr):
    """The batch index of `batch_head`, and the offsets of its first element in `qkv` and in `out`."""
    batch, head = batch_head // H, batch_head % H
    batch_offset = batch.to(tl.int64) * T * H  # a batch may hold over 2**31 elements
    return batch, (3 * batch_offset + head) * D, (batch_offset + head) * D


@triton.jit
def dot(a, b, accumulator=None):
    """`a @ b + accumulator` in fp32. "ieee" disables TF32 for fp32 inputs, and has no effect on 16-bit ones."""
    return tl.dot(a.to(b.dtype), b, accumulator, input_precision="ieee")


@triton.jit
def compute_scores(
    a, b, q_idx, k_idx, key_mask, document_ids, batch,
    T: tl.constexpr, D: tl.constexpr, WINDOW_RADIUS: tl.constexpr, EVEN_SEQ_LEN: tl.constexpr,
):  # fmt: skip
    """The attention scores `a @ b.T * log2(e) / sqrt(D)`, with -inf where a query may not attend to a key.

    `(a, b)` is `(q, k)`, or `(k, q)` for the transposed scores. `q_idx` and `k_idx` hold the token indices: the one
    for `a` as a column, and the one for `b` as a row.
    """
    scores = dot(a, tl.trans(b)) * (LOG2_E * D**-0.5)
    if not EVEN_SEQ_LEN:
        scores = tl.where((q_idx < T) & (k_idx < T), scores, -float("inf"))
    if WINDOW_RADIUS is not None:
        scores = tl.where(tl.abs(q_idx - k_idx) <= WINDOW_RADIUS, scores, -float("inf"))
    if key_mask is not None:
        scores = tl.where(tl.load(key_mask + batch * T + k_idx, mask=k_idx < T, other=0) != 0, scores, -float("inf"))
    if document_ids is not None:
        q_document = tl.load(document_ids + batch * T + q_idx, mask=q_idx < T, other=0)
        k_document = tl.load(document_ids + batch * T + k_idx, mask=k_idx < T, other=0)
        scores = tl.where(q_document == k_document, scores, -float("inf"))
    return scores


@triton.jit
def sample_dropout_scale(seed, batch_head, q_idx, k_idx, T: tl.constexpr, DROPOUT: tl.constexpr):
    """For each score, 0 with probability DROPOUT and otherwise 1 / (1 - DROPOUT).

    Philox is a counter-based RNG: the backward pass regenerates the mask from the same indices, so it is never stored.
    """
    keep = tl.rand(tl.load(seed) + (batch_head.to(tl.int64) << 32), q_idx * T + k_idx, n_rounds=7) >= DROPOUT
    return tl.where(keep, 1.0 / (1.0 - DROPOUT), 0.0)
