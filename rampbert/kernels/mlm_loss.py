"""The output projection and its cross-entropy loss, fused into one operation.

In the shapes below, N is the number of predicted positions, D the hidden size, and V the vocabulary size.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rampbert.kernels.dispatch import Backend


def mlm_loss(hidden: Tensor, weight: Tensor, bias: Tensor, labels: Tensor, backend: Backend = "torch") -> Tensor:
    """The summed cross-entropy of the logits `hidden @ weight.T + bias`, as an fp32 scalar.

    `hidden` is [N, D], `weight` [V, D], `bias` [V] and `labels` [N]. Positions labelled -100 are ignored.
    """
    device_type = hidden.device.type
    dtype = torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else hidden.dtype
    inputs = hidden.to(dtype), weight.to(dtype), bias.to(dtype), labels
    if backend == "triton":
        return torch.ops.rampbert.mlm_loss(*inputs)[0]
    return FusedLinearCrossEntropy.apply(*inputs) if hidden.is_cpu else mlm_loss_reference(*inputs)


def mlm_loss_reference(hidden: Tensor, weight: Tensor, bias: Tensor, labels: Tensor) -> Tensor:
    """The PyTorch reference implementation of `mlm_loss`, with the same shapes."""
    return F.cross_entropy(F.linear(hidden, weight, bias).float(), labels, reduction="sum")


class FusedLinearCrossEntropy(torch.autograd.Function):
    """`mlm_loss` for a CPU, where exp is slow.

    The forward pass saves the logits' gradient [N, V], softmax - one_hot(labels), so the backward pass needs no exp.
    """

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor, labels: Tensor) -> Tensor:
        logits = (hidden @ weight.T).float().add_(bias)  # in-place operations throughout, for uncompiled runs
        has_label, labels = (labels >= 0)[:, None], labels.clamp(min=0)[:, None]
        label_logits = logits.sub_(logits.amax(1, keepdim=True)).gather(1, labels)
        exp_logits = logits.exp_()
        row_sum = exp_logits.sum(1, keepdim=True)
        losses = row_sum.log() - label_logits
        d_logits = exp_logits.mul_(has_label / row_sum).to(hidden.dtype)
        d_logits.scatter_(1, labels, (has_label * ((-losses).exp() - 1)).to(hidden.dtype))
        ctx.save_for_backward(hidden, weight, d_logits)
        return losses.where(has_label, 0).sum()

    @staticmethod
    def backward(ctx: Any, d_loss: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, d_logits = ctx.saved_tensors
        d_bias = hidden.new_ones(len(hidden)) @ d_logits  # faster than d_logits.sum(0)
        return d_logits @ weight * d_loss, d_logits.T @ (hidden * d_loss), d_bias * d_loss, None
