# mypy: disable-error-code="no-untyped-def"
"""FlashAttention-style tiled attention for any sequence length. It never materializes the [T, T] scores.

Each program handles BLOCK_M queries of one (batch, head) pair, and iterates over the keys in blocks of BLOCK_N. The
dK/dV kernel swaps the two roles. Splitting the backward pass into a dQ and a dK/dV kernel gives each gradient element
one writer, so it needs no atomics and is bitwise deterministic.

Arguments, besides those that tiles.py describes:
    seed: [1], the dropout seed; None without dropout.
    rotated: [B, T, 3, H, D], the queries and keys after RoPE; its values are never read. Without RoPE it is `qkv`.
    deltas: [B, H, T] in fp32, sum(d_out * out) over the channels.
    N_ITERS: the most blocks of BLOCK_N that a program visits: all of them, or those that its window can overlap.
    DROPOUT: the dropout probability.
"""

import triton
import triton.language as tl

from rampbert.kernels.triton_attention.tiles import (
    INITIAL_ROW_MAX,
    apply_rope,
    compute_offsets,
    compute_scores,
    dot,
    load_cos_sin,
    load_tile,
    sample_dropout_scale,
    store_head,
    store_tile,
)

SCAN_BLOCK = tl.constexpr(1024)


@triton.jit
def rope_kernel(
    qkv, rope, rotated, T: tl.constexpr, H: tl.constexpr, D: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_M: tl.constexpr
):
    """Write the queries and keys of BLOCK_M tokens to `rotated`, after RoPE.

    This is a separate kernel because Triton can prefetch a tile in the attention loops only if it is used as loaded.
    """
    _batch_head, _batch, qkv_offset, _out, rows, _start_n = _compute_block_offsets(T, H, D, None, BLOCK_M, BLOCK_M, 1)
    cos, sin = load_cos_sin(rope, rows, T, D, BLOCK_D)
    for q_or_k in tl.static_range(2):
        tile = load_tile(qkv + qkv_offset + q_or_k * H * D, rows, 3 * H * D, T, D, BLOCK_D, False)
        store_tile(rotated + qkv_offset + q_or_k * H * D, rows, 3 * H * D, apply_rope(tile, rope, cos, sin), T, D)


@triton.jit
def _apply_inverse_rope(tile, rope, rows, T: tl.constexpr, D: tl.constexpr):
    cos, sin = load_cos_sin(rope, rows, T, D, tile.shape[1])
    return apply_rope(tile, rope, cos, -sin)


@triton.jit
def _compute_block_offsets(
    T: tl.constexpr, H: tl.constexpr, D: tl.constexpr, WINDOW_RADIUS: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, N_ITERS: tl.constexpr,
):  # fmt: skip
    """Return this program's `batch_head`, its `compute_offsets`, its BLOCK_M token indices, and `start_n`.

    `start_n` is the first token of the inner loop: the start of the first block in the window, clamped so that the
    N_ITERS blocks end within the sequence.
    """
    M_BLOCKS: tl.constexpr = (T + BLOCK_M - 1) // BLOCK_M
    start_m = tl.program_id(0) % M_BLOCKS * BLOCK_M
    batch_head = tl.program_id(0) // M_BLOCKS
    batch, qkv_offset, out_offset = compute_offsets(batch_head, T, H, D)
    start_n = 0
    if WINDOW_RADIUS is not None:
        first_block = tl.maximum(start_m - WINDOW_RADIUS, 0) // BLOCK_N
        start_n = tl.minimum(first_block, (T + BLOCK_N - 1) // BLOCK_N - N_ITERS) * BLOCK_N
    return batch_head.to(tl.int64), batch, qkv_offset, out_offset, start_m + tl.arange(0, BLOCK_M), start_n


@triton.jit
def _skip_other_documents(
    document_ids, batch, rows, start_n,
    T: tl.constexpr, WINDOW_RADIUS: tl.constexpr, BLOCK_N: tl.constexpr, N_ITERS: tl.constexpr,
):  # fmt: skip
    """The first token and the block count of the inner loop. A global layer's spans the documents of `rows`."""
    if document_ids is not None and WINDOW_RADIUS is None:
        own_ids = tl.load(document_ids + batch * T + tl.minimum(rows, T - 1))
        min_id, max_id, first, last = tl.min(own_ids), tl.max(own_ids), T, 0
        for start in range(0, T, SCAN_BLOCK):
            tokens = tl.minimum(start + tl.arange(0, SCAN_BLOCK), T - 1)
            ids = tl.load(document_ids + batch * T + tokens)
            is_visible = (min_id <= ids) & (ids <= max_id)
            first = tl.minimum(first, tl.min(tl.where(is_visible, tokens, T)))
            last = tl.maximum(last, tl.max(tl.where(is_visible, tokens, 0)))
        return first // BLOCK_N * BLOCK_N, last // BLOCK_N - first // BLOCK_N + 1
    else:
        return start_n, N_ITERS


@triton.jit
def forward_kernel(
    qkv, rope, key_mask, document_ids, seed, rotated, out, logsumexp, fp8,
    T: tl.constexpr, H: tl.constexpr, D: tl.constexpr, WINDOW_RADIUS: tl.constexpr, EVEN_SEQ_LEN: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr, N_ITERS: tl.constexpr, DROPOUT: tl.constexpr,
):  # fmt: skip
    """Write `out` and `logsumexp` for BLOCK_M queries, with an online softmax.

    Each block of scores S [BLOCK_M, BLOCK_N] may raise the running maximum, so the earlier sums are rescaled:

        new_max = max(row_max, max(S))        P = exp2(S - new_max)        rescale = exp2(row_max - new_max)
        row_sum = row_sum * rescale + sum(P)        accumulator = accumulator * rescale + P @ V

    At the end, out = accumulator / row_sum. Dropout applies after the softmax, so it leaves `row_sum` unchanged.
    """
    batch_head, batch, qkv_offset, _out, queries, start_n = _compute_block_offsets(
        T, H, D, WINDOW_RADIUS, BLOCK_M, BLOCK_N, N_ITERS
    )
    q = load_tile(rotated + qkv_offset, queries, 3 * H * D, T, D, BLOCK_D, EVEN_SEQ_LEN)
    row_max = tl.full([BLOCK_M], INITIAL_ROW_MAX, tl.float32)
    row_sum = tl.zeros([BLOCK_M], tl.float32)
    accumulator = tl.zeros([BLOCK_M, BLOCK_D], tl.float32)
    start_n, block_count = _skip_other_documents(
        document_ids, batch, queries, start_n, T, WINDOW_RADIUS, BLOCK_N, N_ITERS
    )
    for block in range(block_count):
        keys = start_n + block * BLOCK_N + tl.arange(0, BLOCK_N)
        k = load_tile(rotated + qkv_offset + H * D, keys, 3 * H * D, T, D, BLOCK_D, EVEN_SEQ_LEN)
        v = load_tile(qkv + qkv_offset + 2 * H * D, keys, 3 * H * D, T, D, BLOCK_D, EVEN_SEQ_LEN)
        q_idx, k_idx = queries[:, None], keys[None, :]
        scores = compute_scores(q, k, q_idx, k_idx, key_mask, document_ids, batch, T, D, WINDOW_RADIUS, EVEN_SEQ_LEN)
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        probs = tl.exp2(scores - new_max[:, None])
        rescale = tl.exp2(row_max - new_max)
        row_sum = row_sum * rescale + tl.sum(probs, 1)
        if seed is not None:
            probs *= sample_dropout_scale(seed, batch_head, q_idx, k_idx, T, DROPOUT)
        accumulator = dot(probs, v, accumulator * rescale[:, None])
        row_max = new_max
    row_sum = tl.where(row_sum == 0, 1.0, row_sum)  # 0 for a fully masked query
    store_head(out, fp8, batch_head, 0, 1, queries, accumulator / row_sum[:, None], T, H, D)
    tl.store(logsumexp + batch_head * T + queries, row_max + tl.log2(row_sum), mask=queries < T)


@triton.jit
def dq_kernel(
    qkv, rope, key_mask, document_ids, seed, rotated, out, logsumexp, d_out, deltas, d_qkv, fp8,
    T: tl.constexpr, H: tl.constexpr, D: tl.constexpr, WINDOW_RADIUS: tl.constexpr, EVEN_SEQ_LEN: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr, N_ITERS: tl.constexpr, DROPOUT: tl.constexpr,
):  # fmt: skip
    """Write the gradient of BLOCK_M queries to `d_qkv`, and their `deltas`. For each block of keys:

        P = exp2(S - logsumexp)        dP = dO @ V.T        dS = P * (dP - delta)        dQ += dS @ K / sqrt(D)

    The softmax gradient needs delta = sum(P * dP) over all keys. That equals sum(dO * O) over the channels, which is
    known before the loop. The inverse RoPE rotation maps dQ to the unrotated queries.
    """
    batch_head, batch, qkv_offset, out_offset, queries, start_n = _compute_block_offsets(
        T, H, D, WINDOW_RADIUS, BLOCK_M, BLOCK_N, N_ITERS
    )
    q = load_tile(rotated + qkv_offset, queries, 3 * H * D, T, D, BLOCK_D, EVEN_SEQ_LEN)
    do = load_tile(d_out + out_offset, queries, H * D, T, D, BLOCK_D, EVEN_SEQ_LEN)
    o = load_tile(out + out_offset, queries, H * D, T, D, BLOCK_D, EVEN_SEQ_LEN)
    delta = tl.sum(do.to(tl.float32) * o.to(tl.float32), 1)
    tl.store(deltas + batch_head * T + queries, delta, mask=queries < T)  # for dkdv_kernel, which runs next
    row_logsumexp = tl.load(logsumexp + batch_head * T + queries, mask=queries < T, other=0.0)
    dq = tl.zeros([BLOCK_M, BLOCK_D], tl.float32)
    start_n, block_count = _skip_other_documents(
        document_ids, batch, queries, start_n, T, WINDOW_RADIUS, BLOCK_N, N_ITERS
    )
    for block in range(block_count):
        keys = start_n + block * BLOCK_N + tl.arange(0, BLOCK_N)
        k = load_tile(rotated + qkv_offset + H * D, keys, 3 * H * D, T, D, BLOCK_D, EVEN_SEQ_LEN)
        v = load_tile(qkv + qkv_offset + 2 * H * D, keys, 3 * H * D, T, D, BLOCK_D, EVEN_SEQ_LEN)
        q_idx, k_idx = queries[:, None], keys[None, :]
        scores = compute_scores(q, k, q_idx, k_idx, key_mask, document_ids, batch, T, D, WINDOW_RADIUS, EVEN_SEQ_LEN)
        dp = dot(do, tl.trans(v))
        if seed is not None:
            dp *= sample_dropout_scale(seed, batch_head, q_idx, k_idx, T, DROPOUT)
        ds = tl.exp2(scores - row_logsumexp[:, None]) * (dp - delta[:, None])
        dq = dot(ds, k, dq)
    store_head(d_qkv, fp8, batch_head, 0, 3, queries, _apply_inverse_rope(dq * D**-0.5, rope, queries, T, D), T, H, D)


@triton.jit
def dkdv_kernel(
    qkv, rope, key_mask, document_ids, seed, rotated, logsumexp, d_out, deltas, d_qkv, fp8,
    T: tl.constexpr, H: tl.constexpr, D: tl.constexpr, WINDOW_RADIUS: tl.constexpr, EVEN_SEQ_LEN: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr, N_ITERS: tl.constexpr, DROPOUT: tl.constexpr,
):  # fmt: skip
    """Write the gradients of BLOCK_M keys and values to `d_qkv`. For each block of BLOCK_N queries:

        dV += P.T @ dO        dK += dS.T @ Q / sqrt(D)

    P and dS are those of `dq_kernel`, but computed already transposed, as [keys, queries].
    """
    batch_head, batch, qkv_offset, out_offset, keys, start_n = _compute_block_offsets(
        T, H, D, WINDOW_RADIUS, BLOCK_M, BLOCK_N, N_ITERS
    )
    k = load_tile(rotated + qkv_offset + H * D, keys, 3 * H * D, T, D, BLOCK_D, EVEN_SEQ_LEN)
    v = load_tile(qkv + qkv_offset + 2 * H * D, keys, 3 * H * D, T, D, BLOCK_D, EVEN_SEQ_LEN)
    dk = tl.zeros([BLOCK_M, BLOCK_D], tl.float32)
    dv = tl.zeros([BLOCK_M, BLOCK_D], tl.float32)
    start_n, block_count = _skip_other_documents(document_ids, batch, keys, start_n, T, WINDOW_RADIUS, BLOCK_N, N_ITERS)
    for block in range(block_count):
        queries = start_n + block * BLOCK_N + tl.arange(0, BLOCK_N)
        q = load_tile(rotated + qkv_offset, queries, 3 * H * D, T, D, BLOCK_D, EVEN_SEQ_LEN)
        do = load_tile(d_out + out_offset, queries, H * D, T, D, BLOCK_D, EVEN_SEQ_LEN)
        row_logsumexp = tl.load(logsumexp + batch_head * T + queries, mask=queries < T, other=0.0)
        delta = tl.load(deltas + batch_head * T + queries, mask=queries < T, other=0.0)
        q_idx, k_idx = queries[None, :], keys[:, None]
        scores = compute_scores(k, q, q_idx, k_idx, key_mask, document_ids, batch, T, D, WINDOW_RADIUS, EVEN_SEQ_LEN)
        probs = tl.exp2(scores - row_logsumexp[None, :])
        dropout_scale = 1.0
        if seed is not None:
            dropout_scale = sample_dropout_scale(seed, batch_head, q_idx, k_idx, T, DROPOUT)
        dv = dot(probs * dropout_scale, do, dv)
        ds = probs * (dot(v, tl.trans(do)) * dropout_scale - delta[None, :])
        dk = dot(ds, q, dk)
    store_head(d_qkv, fp8, batch_head, 1, 3, keys, _apply_inverse_rope(dk * D**-0.5, rope, keys, T, D), T, H, D)
    store_head(d_qkv, fp8, batch_head, 2, 3, keys, dv, T, H, D)
