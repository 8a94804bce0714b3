"""A LayerNorm without bias that writes FP8, with the residual sums before it and in its backward pass.

In the shapes below, M is the number of tokens and D the hidden size. A `weight` of None means no normalization.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from rampbert.kernels.dispatch import Backend
from rampbert.kernels.fp8.projection import Fp8Matrix, quantize


def add_and_normalize(
    x: Tensor, addend: Tensor | None, weight: Tensor | None, eps: float, target: Fp8Matrix, backend: Backend
) -> Tensor:
    """Return `x + addend` [M, D], and write its norm to `target`."""
    if backend == "triton" and weight is not None:
        from rampbert.kernels.fp8.layer_norm_triton import launch_forward

        return launch_forward(x, addend, weight, eps, target)
    x = x if addend is None else x + addend
    quantize(x if weight is None else F.layer_norm(x.float(), weight.shape, weight, eps=eps), target, backend)
    return x


def compute_norm_gradients(
    x: Tensor, weight: Tensor | None, eps: float, d_normalized: Tensor, d_residual: Tensor, backend: Backend
) -> tuple[Tensor, Tensor | None]:
    """The gradient of the norm's input `x` [M, D] plus `d_residual`, and the gradient of `weight`."""
    if weight is None:
        return d_residual + d_normalized, None
    if backend == "triton":
        from rampbert.kernels.fp8.layer_norm_triton import launch_backward

        return launch_backward(x, weight, eps, d_normalized, d_residual)
    with torch.enable_grad():
        inputs = x.detach().float().requires_grad_(), weight.detach().requires_grad_()
        normalized = F.layer_norm(inputs[0], weight.shape, inputs[1], eps=eps)
    d_x, d_weight = torch.autograd.grad(normalized, inputs, d_normalized.float())
    return (d_x + d_residual).to(x.dtype), d_weight
