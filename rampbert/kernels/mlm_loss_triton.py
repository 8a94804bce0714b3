# mypy: disable-error-code="no-untyped-def"
"""The Triton backend of mlm_loss.py: a chunked, fused linear cross-entropy.

The logits exist for one chunk of positions at a time, in the compute dtype. The kernel overwrites them with their
gradient, from which two more matmuls give the gradients of `hidden` and `weight`. So the logits are never saved or
recomputed, and the backward pass only scales the saved gradients. All three matmuls run in cuBLAS.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

MAX_LOGITS_PER_CHUNK = 1 << 28  # 512 MB in bf16


@triton.jit
def cross_entropy_kernel(logits, labels, losses, logsumexps, row_stride, VOCAB_SIZE: tl.constexpr, BLOCK: tl.constexpr):
    """Compute one row's cross-entropy per program, and overwrite the row with its gradient.

    It reads the row twice, BLOCK columns at a time, and computes in fp32 registers. The first loop is an online
    logsumexp, which rescales the running sum whenever the running maximum rises. The second writes the gradient:

        loss = logsumexp - logits[label]        d_logits = exp(logits - logsumexp) - one_hot(label)

    Args:
        logits: [N, VOCAB_SIZE], with rows `row_stride` elements apart.
        labels: [N]. A negative label gives zero loss and gradient; one beyond the vocabulary gives a NaN loss.
        losses: [N] in fp32, the output.
        logsumexps: [N] in fp32, or None. If given, it receives the logsumexp, and the logits are left as they are.
    """
    row = tl.program_id(0).to(tl.int64)  # row * row_stride may exceed 2**31
    logits += row * row_stride
    label = tl.load(labels + row)

    row_max = -float("inf")
    row_sum = 0.0
    for start in range(0, VOCAB_SIZE, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        values = tl.load(logits + columns, mask=columns < VOCAB_SIZE, other=-float("inf")).to(tl.float32)
        new_max = tl.maximum(row_max, tl.max(values, 0))
        row_sum = row_sum * tl.exp(row_max - new_max) + tl.sum(tl.exp(values - new_max), 0)
        row_max = new_max
    logsumexp = row_max + tl.log(row_sum)
    label_logit = tl.load(logits + label, mask=(label >= 0) & (label < VOCAB_SIZE), other=float("nan")).to(tl.float32)
    tl.store(losses + row, tl.where(label >= 0, logsumexp - label_logit, 0.0))

    if logsumexps is not None:
        tl.store(logsumexps + row, logsumexp)
    else:
        tl.debug_barrier()  # no thread may overwrite the label's logit before it is read
        for start in range(0, VOCAB_SIZE, BLOCK):
            columns = start + tl.arange(0, BLOCK)
            values = tl.load(logits + columns, mask=columns < VOCAB_SIZE, other=0.0).to(tl.float32)
            gradient = tl.where(label >= 0, tl.exp(values - logsumexp) - (columns == label).to(tl.float32), 0.0)
            tl.store(logits + columns, gradient.to(logits.dtype.element_ty), mask=columns < VOCAB_SIZE)


def launch_cross_entropy(logits: Tensor, labels: Tensor, logsumexps: Tensor | None = None) -> Tensor:
    """Return the fp32 losses [N]. Fill `logsumexps` if given, and otherwise overwrite `logits` with their gradient."""
    row_count, vocab_size = logits.shape
    losses = logits.new_empty(row_count, dtype=torch.float32)
    config = {"VOCAB_SIZE": vocab_size, "BLOCK": min(8192, triton.next_power_of_2(vocab_size)), "num_warps": 16}
    launch = cross_entropy_kernel[(row_count,)]
    launch(logits, labels.contiguous(), losses, logsumexps, logits.stride(0), enable_fp_fusion=True, **config)
    return losses


def _get_chunk_size(hidden: Tensor, weight: Tensor) -> int:
    """Positions per chunk. The gradients are sums, not yet means, so in fp16 a large chunk could overflow."""
    return min(max(1, MAX_LOGITS_PER_CHUNK // len(weight)), 1024 if hidden.dtype == torch.float16 else len(hidden) + 1)


def _allocate_outputs(hidden: Tensor, weight: Tensor, bias: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
    """Uninitialized outputs of `_forward`, for tracing. Gradients that accumulate over several chunks are fp32."""
    accumulator_dtype = torch.float32 if len(hidden) > _get_chunk_size(hidden, weight) else hidden.dtype
    d_weight, d_bias = (hidden.new_empty(tensor.shape, dtype=accumulator_dtype) for tensor in (weight, bias))
    return hidden.new_empty((), dtype=torch.float32), hidden.new_empty(hidden.shape), d_weight, d_bias


@torch.library.custom_op("rampbert::mlm_loss", mutates_args=())
def _forward(hidden: Tensor, weight: Tensor, bias: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The summed loss, and its gradients with respect to `hidden`, `weight` and `bias`."""
    size, d_hidden = _get_chunk_size(hidden, weight), hidden.new_empty(hidden.shape)
    totals: list[Tensor] = []  # the loss, d_weight and d_bias
    for chunk, chunk_labels, d_chunk in zip(hidden.split(size), labels.split(size), d_hidden.split(size), strict=True):
        logits = torch.addmm(bias, chunk, weight.T)
        terms = [launch_cross_entropy(logits, chunk_labels).sum(), logits.T @ chunk, logits.sum(0)]
        torch.mm(logits, weight, out=d_chunk)
        totals = [total.float().add_(term) for total, term in zip(totals, terms, strict=True)] if totals else terms
    return totals[0], d_hidden, totals[1], totals[2]


def _setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, ...]) -> None:
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*output[1:])


def _scale_gradients(ctx: Any, d_loss: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    return *(gradient.float() * d_loss for gradient in ctx.saved_tensors), None


_forward.register_fake(_allocate_outputs)
_forward.register_autograd(_scale_gradients, setup_context=_setup_context)
