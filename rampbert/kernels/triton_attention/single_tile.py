# mypy: disable-error-code="no-untyped-def"
"""Attention for sequences that fit in one tile, which is bound by memory bandwidth and not by arithmetic.

There is one forward and one backward kernel, and each reads every input once. Both are persistent kernels: a program
stays on its multiprocessor and loops over (batch, head) pairs, so it loads the RoPE table once, and software pipelining
prefetches the next pairs while it computes the current one.

Arguments, besides those that tiles.py describes:
    batch_head_count: B * H.
    BLOCK_T: the number of rows in a tile, at least T.
    NUM_STAGES: the depth of the software pipeline.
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
    store_head,
)


@triton.jit
def _load_qkv(base, tokens, rope, cos, sin, T: tl.constexpr, H: tl.constexpr, D: tl.constexpr, BLOCK_D: tl.constexpr):
    """One head's queries and keys after RoPE, and its values, each [BLOCK_T, BLOCK_D]."""
    EVEN_SEQ_LEN: tl.constexpr = tokens.shape[0] == T
    q = load_tile(base, tokens, 3 * H * D, T, D, BLOCK_D, EVEN_SEQ_LEN)
    k = load_tile(base + H * D, tokens, 3 * H * D, T, D, BLOCK_D, EVEN_SEQ_LEN)
    v = load_tile(base + 2 * H * D, tokens, 3 * H * D, T, D, BLOCK_D, EVEN_SEQ_LEN)
    return apply_rope(q, rope, cos, sin), apply_rope(k, rope, cos, sin), v


@triton.jit
def single_tile_forward_kernel(
    qkv, rope, key_mask, document_ids, out, logsumexp, fp8, batch_head_count,
    T: tl.constexpr, H: tl.constexpr, D: tl.constexpr, WINDOW_RADIUS: tl.constexpr,
    BLOCK_T: tl.constexpr, BLOCK_D: tl.constexpr, NUM_STAGES: tl.constexpr,
):  # fmt: skip
    """Write `out` and `logsumexp`. All scores S [BLOCK_T, BLOCK_T] fit in registers, so no online softmax is needed.

    With P = exp2(S - row_max), out = P @ V / sum(P) and logsumexp = row_max + log2(sum(P)), summing over the keys.
    """
    tokens = tl.arange(0, BLOCK_T)
    q_idx, k_idx = tokens[:, None], tokens[None, :]
    cos, sin = load_cos_sin(rope, tokens, T, D, BLOCK_D)
    for batch_head in tl.range(tl.program_id(0), batch_head_count, tl.num_programs(0), num_stages=NUM_STAGES):
        batch_head = tl.cast(batch_head, tl.int32)
        batch, qkv_offset, _ = compute_offsets(batch_head, T, H, D)
        q, k, v = _load_qkv(qkv + qkv_offset, tokens, rope, cos, sin, T, H, D, BLOCK_D)
        scores = compute_scores(q, k, q_idx, k_idx, key_mask, document_ids, batch, T, D, WINDOW_RADIUS, T == BLOCK_T)
        row_max = tl.maximum(tl.max(scores, 1), INITIAL_ROW_MAX)
        probs = tl.exp2(scores - row_max[:, None])
        row_sum = tl.maximum(tl.sum(probs, 1), 1.0)  # the sum is below 1 only for a fully masked query
        store_head(out, fp8, batch_head, 0, 1, tokens, dot(probs, v) / row_sum[:, None], T, H, D)
        tl.store(logsumexp + batch_head * T + tokens, row_max + tl.log2(row_sum), mask=tokens < T)


@triton.jit
def single_tile_backward_kernel(
    qkv, rope, key_mask, document_ids, logsumexp, d_out, d_qkv, fp8, batch_head_count,
    T: tl.constexpr, H: tl.constexpr, D: tl.constexpr, WINDOW_RADIUS: tl.constexpr,
    BLOCK_T: tl.constexpr, BLOCK_D: tl.constexpr, NUM_STAGES: tl.constexpr,
):  # fmt: skip
    """Write all of `d_qkv`, recomputing the probabilities P = exp2(S - logsumexp).

        dP = dO @ V.T        dS = P * (dP - sum(P * dP)) / sqrt(D), summing over the keys
        dV = P.T @ dO        dQ = dS @ K        dK = dS.T @ Q

    The inverse RoPE rotation then maps dQ and dK to the unrotated inputs. The tile holds every key, so the sum in dS is
    computed directly, and `out` is not read.
    """
    tokens = tl.arange(0, BLOCK_T)
    q_idx, k_idx = tokens[:, None], tokens[None, :]
    cos, sin = load_cos_sin(rope, tokens, T, D, BLOCK_D)
    for batch_head in tl.range(tl.program_id(0), batch_head_count, tl.num_programs(0), num_stages=NUM_STAGES):
        batch_head = tl.cast(batch_head, tl.int32)
        batch, qkv_offset, out_offset = compute_offsets(batch_head, T, H, D)
        q, k, v = _load_qkv(qkv + qkv_offset, tokens, rope, cos, sin, T, H, D, BLOCK_D)
        do = load_tile(d_out + out_offset, tokens, H * D, T, D, BLOCK_D, T == BLOCK_T)
        row_logsumexp = tl.load(logsumexp + batch_head * T + tokens, mask=tokens < T, other=0.0)
        scores = compute_scores(q, k, q_idx, k_idx, key_mask, document_ids, batch, T, D, WINDOW_RADIUS, T == BLOCK_T)
        probs = tl.exp2(scores - row_logsumexp[:, None])
        ds = probs * dot(do, tl.trans(v))
        ds = ((ds - probs * tl.sum(ds, 1)[:, None]) * D**-0.5).to(q.dtype)
        store_head(d_qkv, fp8, batch_head, 2, 3, tokens, dot(tl.trans(probs.to(q.dtype)), do), T, H, D)
        store_head(d_qkv, fp8, batch_head, 0, 3, tokens, apply_rope(dot(ds, k), rope, cos, -sin), T, H, D)
        store_head(d_qkv, fp8, batch_head, 1, 3, tokens, apply_rope(dot(tl.trans(ds), q), rope, cos, -sin), T, H, D)
