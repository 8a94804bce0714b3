"""The `rampbert::attention` custom operator, and the launch configuration of its kernels.

Block sizes are fixed, not autotuned, so that every rank and every resumed run rounds identically. Those for Hopper were
benchmarked for head dimensions up to 64; the others are the largest that spill no registers. tiles.py and tiled.py
describe the tensors and their shapes.
"""

from typing import Any

import torch
import triton
from torch import Tensor

from rampbert.kernels.fp8.projection import Fp8Matrix
from rampbert.kernels.triton_attention.single_tile import single_tile_backward_kernel, single_tile_forward_kernel
from rampbert.kernels.triton_attention.tiled import dkdv_kernel, dq_kernel, forward_kernel, rope_kernel

MAX_HEAD_DIM = 256
ROPE_BLOCK_M = 32


def is_hopper(device: torch.device) -> bool:
    """Whether `device` is a Hopper GPU. Also true for Triton's interpreter, so that CPU tests reach every kernel."""
    # ROCm also reports a major version of 9, for AMD's gfx9 family.
    return device.type != "cuda" or (torch.version.hip is None and torch.cuda.get_device_capability(device)[0] == 9)


def _can_use_single_tile(qkv: Tensor, dropout: float) -> bool:
    """The single-tile kernels need Hopper's shared memory, and have no registers left for dropout's RNG."""
    fits = qkv.size(1) <= 128 and qkv.size(4) <= 64 and qkv.element_size() == 2
    return fits and not dropout and is_hopper(qkv.device)


def _configure_single_tile(qkv: Tensor, has_masks: bool) -> tuple[int, dict[str, Any]]:
    """The grid size and the launch arguments. Masks use the shared memory of the third pipeline stage."""
    block_t, batch_head_count = 128 if qkv.size(1) > 64 else 64, qkv.size(0) * qkv.size(3)
    sm_count = torch.cuda.get_device_properties(qkv.device).multi_processor_count if qkv.is_cuda else 1
    config = {"BLOCK_T": block_t, "NUM_STAGES": 2 if has_masks else 3, "num_warps": block_t // 16}
    return min(batch_head_count, sm_count * 128 // block_t), config | {"batch_head_count": batch_head_count}


def _configure_tiled(kernel: Any, qkv: Tensor, block_d: int, window_radius: int | None) -> tuple[int, dict[str, Any]]:
    """The grid size and the launch arguments."""
    batch_size, seq_len, _, head_count, _ = qkv.shape
    block_m, block_n, warps, stages = _get_block_config(kernel, qkv, block_d)
    iterations = triton.cdiv(seq_len, block_n)
    if window_radius is not None:  # visit only the blocks that overlap the window
        iterations = min(iterations, block_m // block_n + 2 * triton.cdiv(window_radius, block_n))
    config = {"BLOCK_M": block_m, "BLOCK_N": block_n, "N_ITERS": iterations, "EVEN_SEQ_LEN": seq_len % block_m == 0}
    return batch_size * head_count * triton.cdiv(seq_len, block_m), config | {"num_warps": warps, "num_stages": stages}


def _get_block_config(kernel: Any, qkv: Tensor, block_d: int) -> tuple[int, int, int, int]:
    """BLOCK_M, BLOCK_N, num_warps and num_stages for a kernel of tiled.py."""
    if block_d * qkv.element_size() > 128:
        return 64, 32 if kernel is forward_kernel else 16, 8, 2
    if is_hopper(qkv.device):
        return 64, 64 if kernel is forward_kernel else 32, 4, 3
    block_m = 128 if qkv.size(1) > 64 else 64
    return block_m, {forward_kernel: 64, dq_kernel: 32, dkdv_kernel: 16}[kernel], block_m // 16, 2


def _get_shape_constants(qkv: Tensor) -> dict[str, int]:
    _, seq_len, _, head_count, head_dim = qkv.shape
    if head_dim > MAX_HEAD_DIM or max(seq_len, 3 * head_count * head_dim) * seq_len >= 2**31:
        raise ValueError(f"the Triton attention kernel does not support {seq_len=} with {head_dim=}")
    block_d = max(16, triton.next_power_of_2(head_dim))  # tensor cores need at least 16
    return {"T": seq_len, "H": head_count, "D": head_dim, "BLOCK_D": block_d}


def _apply_rope(qkv: Tensor, rope: Tensor | None) -> Tensor:
    """The queries and keys after RoPE, in the layout of `qkv`. The values are left uninitialized."""
    if rope is None:
        return qkv
    rotated, grid = qkv.new_empty(qkv.shape), (qkv.size(0) * qkv.size(3) * triton.cdiv(qkv.size(1), ROPE_BLOCK_M),)
    constants = _get_shape_constants(qkv) | {"BLOCK_M": ROPE_BLOCK_M}
    rope_kernel[grid](qkv.contiguous(), rope.contiguous(), rotated, enable_fp_fusion=True, **constants)
    return rotated


def _launch(kernel: Any, tensors: list[Any], fp8: Fp8Matrix | None, window_radius: int | None, dropout: float) -> None:
    """Run `kernel` on `tensors`, which start with qkv, rope, key_mask and document_ids."""
    constants = _get_shape_constants(qkv := tensors[0])
    if _can_use_single_tile(qkv, dropout):
        grid_size, config = _configure_single_tile(qkv, has_masks=tensors[2] is not None or tensors[3] is not None)
    else:
        grid_size, config = _configure_tiled(kernel, qkv, constants["BLOCK_D"], window_radius)
        config["DROPOUT"] = dropout
    tensors = [None if tensor is None else tensor.contiguous() for tensor in tensors]
    launch = kernel[(grid_size,)]
    launch(*tensors, fp8 and tuple(fp8), WINDOW_RADIUS=window_radius, enable_fp_fusion=True, **constants, **config)


def _allocate_outputs(qkv: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    """Uninitialized `out` [B, T, H, D] and `logsumexp` [B, H, T]."""
    B, T, _qkv, H, D = qkv.shape
    return qkv.new_empty(B, T, H, D), qkv.new_empty(B, H, T, dtype=torch.float32)


def launch_forward(
    qkv: Tensor, rope: Tensor | None, key_mask: Tensor | None, document_ids: Tensor | None, seed: Tensor | None,
    window_radius: int | None, dropout: float, fp8: Fp8Matrix | None = None,
) -> tuple[Any, Tensor]:  # fmt: skip
    """Return `out` and `logsumexp`. With `fp8`, `out` is None unless the backward pass reads it."""
    inputs = [qkv, rope, key_mask, document_ids]
    out, logsumexp = _allocate_outputs(qkv)
    if _can_use_single_tile(qkv, dropout):
        outputs = None if fp8 else out, logsumexp
        _launch(single_tile_forward_kernel, [*inputs, *outputs], fp8, window_radius, dropout)
        return outputs
    _launch(forward_kernel, [*inputs, seed, _apply_rope(qkv, rope), out, logsumexp], fp8, window_radius, dropout)
    return out, logsumexp


def launch_backward(
    qkv: Tensor, rope: Tensor | None, key_mask: Tensor | None, document_ids: Tensor | None, seed: Tensor | None,
    out: Tensor | None, logsumexp: Any, d_out: Tensor, window_radius: int | None, dropout: float,
    fp8: Fp8Matrix | None = None,
) -> Any:  # fmt: skip
    """Return `d_qkv`, or write it to `fp8`."""
    inputs = [qkv, rope, key_mask, document_ids]
    d_qkv = None if fp8 else qkv.new_empty(qkv.shape)
    if _can_use_single_tile(qkv, dropout):
        _launch(single_tile_backward_kernel, [*inputs, logsumexp, d_out, d_qkv], fp8, window_radius, dropout)
    else:
        inputs += [seed, _apply_rope(qkv, rope)]
        deltas = logsumexp.new_empty(logsumexp.shape)
        _launch(dq_kernel, [*inputs, out, logsumexp, d_out, deltas, d_qkv], fp8, window_radius, dropout)
        _launch(dkdv_kernel, [*inputs, logsumexp, d_out, deltas, d_qkv], fp8, window_radius, dropout)
    return d_qkv


@torch.library.custom_op("rampbert::attention", mutates_args=())
def _forward(
    qkv: Tensor, rope: Tensor | None, key_mask: Tensor | None, document_ids: Tensor | None, seed: Tensor | None,
    window_radius: int | None, dropout: float,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    return launch_forward(qkv, rope, key_mask, document_ids, seed, window_radius, dropout)


@torch.library.custom_op("rampbert::attention_backward", mutates_args=())
def _backward(
    qkv: Tensor, rope: Tensor | None, key_mask: Tensor | None, document_ids: Tensor | None, seed: Tensor | None,
    out: Tensor, logsumexp: Tensor, d_out: Tensor, window_radius: int | None, dropout: float,
) -> Tensor:  # fmt: skip
    return launch_backward(qkv, rope, key_mask, document_ids, seed, out, logsumexp, d_out, window_radius, dropout)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.window_radius, ctx.dropout = inputs
    ctx.save_for_backward(*tensors, *output)


def _compute_gradients(ctx: Any, d_out: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    return _backward(*ctx.saved_tensors, d_out, ctx.window_radius, ctx.dropout), *[None] * 6


_forward.register_fake(_allocate_outputs)
_backward.register_fake(lambda qkv, *_: qkv.new_empty(qkv.shape))
_forward.register_autograd(_compute_gradients, setup_context=_setup_context)
