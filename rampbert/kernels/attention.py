"""Bidirectional attention over packed QKV, with RoPE and padding, document and sliding-window masks.

In the shapes below, B is the batch size, T the sequence length, H the number of heads, and D the head dimension.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from rampbert.kernels.dispatch import Backend
from rampbert.kernels.dropout import dropout as apply_dropout

# Maps [B, H, T, D] to a subset of its tokens, [B, H, P, D], or to blocks of them, [B, H, blocks, block_size, D].
type TokenSelector = Callable[[Tensor], Tensor]
MIN_BLOCK_SIZE = 16


def attention(
    qkv: Tensor,
    rope: Tensor | None = None,
    key_mask: Tensor | None = None,
    document_ids: Tensor | None = None,
    window_radius: int | None = None,
    dropout: float = 0.0,
    keep: Tensor | None = None,
    backend: Backend = "torch",
) -> Tensor:
    """Self-attention from `qkv` [B, T, 3, H, D] to [B, T, H, D]. A query whose keys are all masked outputs zeros.

    Args:
        rope: [2, T, D / 2], from `compute_rope_table`.
        key_mask: [B, T], false at padding.
        document_ids: [B, T]; a query attends only to keys with its own id.
        window_radius: a query attends only to keys at most this many tokens away.
        dropout: the dropout probability of the attention weights.
        keep: [B, P], the query positions to return. The output is then [B, P, H, D].
    """
    if backend == "triton":
        seed = torch.randint(2**31 - 1, (1,), device=qkv.device) if dropout else None
        output = torch.ops.rampbert.attention(qkv, rope, key_mask, document_ids, seed, window_radius, dropout)[0]
        return output if keep is None else output.take_along_dim(keep[:, :, None, None], 1)

    selectors: tuple[TokenSelector, TokenSelector] = _select_all, _select_all
    if keep is not None:
        selectors = _make_position_selector(keep), _select_all
    elif qkv.is_cpu and window_radius:
        selectors = _make_block_selectors(qkv.size(1), window_radius)
    use_sdpa = not qkv.is_cpu  # on a CPU, a compiled matmul and softmax are faster than SDPA
    return attention_reference(qkv, rope, key_mask, document_ids, window_radius, dropout, use_sdpa, *selectors)


def _select_all(x: Tensor) -> Tensor:
    return x


def _make_position_selector(positions: Tensor) -> TokenSelector:
    def select_positions(x: Tensor) -> Tensor:
        x = x.expand(len(positions), -1, -1, -1)
        return x.gather(2, positions[:, None, :, None].expand(-1, x.size(1), -1, x.size(3)))

    return select_positions


def _make_block_selectors(seq_len: int, window_radius: int) -> tuple[TokenSelector, TokenSelector]:
    """Selectors for blockwise local attention: blocks of queries, and each block's keys with a halo on both sides.

    A halo is `window_radius` keys. Those that wrap around the sequence lie outside the window, so the mask hides them.
    """
    candidates = range(max(MIN_BLOCK_SIZE, window_radius), seq_len // 2 - 2 * window_radius + 1)
    block_sizes = [size for size in candidates if seq_len % size == 0]
    if not block_sizes:  # no block size would halve the FLOPs
        return _select_all, _select_all

    def split_into_blocks(x: Tensor) -> Tensor:
        return x.unflatten(2, (-1, block_sizes[0]))

    def split_with_halo(x: Tensor) -> Tensor:
        x = split_into_blocks(x)
        return torch.cat([x[..., -window_radius:, :].roll(1, 2), x, x[..., :window_radius, :].roll(-1, 2)], 3)

    return split_into_blocks, split_with_halo


def attention_reference(
    qkv: Tensor,
    rope: Tensor | None = None,
    key_mask: Tensor | None = None,
    document_ids: Tensor | None = None,
    window_radius: int | None = None,
    dropout: float = 0.0,
    use_sdpa: bool = False,
    select_queries: TokenSelector = _select_all,
    select_keys: TokenSelector = _select_all,
) -> Tensor:
    """The PyTorch reference implementation of `attention`, with the same arguments and shapes.

    `use_sdpa` calls `F.scaled_dot_product_attention` instead of an explicit softmax. The two selectors only save
    computation: they omit queries whose output is not needed, and keys that the window would mask.
    """
    q, k, v = (x.transpose(1, 2) for x in qkv.unbind(2))
    if rope is not None:
        q, k = _apply_rope(q, rope), _apply_rope(k, rope)
    q, k, v = select_queries((q * q.size(-1) ** -0.5).to(v.dtype)), select_keys(k.to(v.dtype)), select_keys(v)

    mask = None  # true where a query attends to a key; it broadcasts to the scores
    if key_mask is not None:
        mask = select_keys(key_mask[:, None, :, None]).mT
    if document_ids is not None:
        same_document = select_queries(document_ids[:, None, :, None]) == select_keys(document_ids[:, None, :, None]).mT
        mask = same_document if mask is None else mask & same_document
    if window_radius is not None and window_radius < qkv.size(1) - 1:
        index = torch.arange(qkv.size(1), device=qkv.device, dtype=torch.float32).view(1, 1, -1, 1)  # the scores' dtype
        in_window = (select_queries(index) - select_keys(index).mT).abs() <= window_radius
        mask = in_window if mask is None else mask & in_window
    fully_masked = None
    if mask is not None and key_mask is not None:  # only padding can mask a token from itself
        fully_masked = ~mask.any(-1, keepdim=True)
        mask = mask | fully_masked  # a softmax over no keys is NaN

    if use_sdpa:
        output = F.scaled_dot_product_attention(q, k, v, attn_mask=mask, dropout_p=dropout, scale=1.0)
    else:
        scores = (q @ k.mT).float()
        if mask is not None:
            scores = scores.masked_fill(~mask, -torch.inf)
        output = apply_dropout(scores.softmax(-1), dropout).to(v.dtype) @ v
    if fully_masked is not None:
        output = output.masked_fill(fully_masked, 0)
    return output.flatten(2, -2).transpose(1, 2)


def compute_rope_table(seq_len: int, head_dim: int, theta: float, device: torch.device | None = None) -> Tensor:
    """RoPE's cosines and sines, [2, seq_len, head_dim / 2]. Channel i is rotated with channel i + head_dim / 2."""
    frequencies = 1.0 / theta ** (torch.arange(0, head_dim, 2, device=device, dtype=torch.float32) / head_dim)
    angles = torch.arange(seq_len, device=device, dtype=torch.float32)[:, None] * frequencies
    return torch.stack([angles.cos(), angles.sin()])


def _apply_rope(x: Tensor, rope: Tensor) -> Tensor:
    """Rotate `x` [B, H, T, D]. Written with a flip, so that forward and backward each compile to one pass over `x`."""
    cos, sin = rope[:, :, None]
    halves = x.unflatten(-1, (2, -1))
    return (halves * cos + halves.flip(-2) * torch.cat([-sin, sin], 1)).flatten(-2)
