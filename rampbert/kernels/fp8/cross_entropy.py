"""The summed cross-entropy of `logits` [N, V] and `labels` [N], with a backward pass that writes an Fp8Matrix."""

import torch
import torch.nn.functional as F
from torch import Tensor

from rampbert.kernels.dispatch import Backend
from rampbert.kernels.fp8.projection import Fp8Matrix, quantize


def compute_cross_entropy(logits: Tensor, labels: Tensor, backend: Backend) -> tuple[Tensor, Tensor]:
    """The loss and each row's logsumexp, in fp32. Positions labelled -100 are ignored."""
    if backend == "triton":
        from rampbert.kernels.mlm_loss_triton import launch_cross_entropy

        logsumexp = logits.new_empty(len(logits), dtype=torch.float32)
        return launch_cross_entropy(logits, labels, logsumexp).sum(), logsumexp
    return F.cross_entropy(logits.float(), labels, reduction="sum"), logits.float().logsumexp(1)


def write_logit_gradient(
    logits: Tensor, labels: Tensor, logsumexp: Tensor, d_loss: Tensor, target: Fp8Matrix, backend: Backend
) -> Tensor:
    """Write (softmax - one_hot(labels)) × `d_loss`. Return its unquantized column sums [V], the bias's gradient."""
    if backend == "triton":
        from rampbert.kernels.fp8.cross_entropy_triton import launch_logit_gradient

        return launch_logit_gradient(logits, labels, logsumexp, d_loss, target)
    is_label = torch.arange(logits.size(1), device=logits.device) == labels[:, None]
    d_logits = ((logits - logsumexp[:, None]).exp() - is_label.float()) * (d_loss * (labels >= 0)[:, None])
    quantize(d_logits, target)
    return d_logits.sum(0)
