"""The differentiable FP8 operations: a linear layer, a transformer sublayer, and the output projection with its loss.

Autograd passes a gradient in the dtype of the forward tensor, so a kernel can hand an FP8 gradient to a matmul only
within one Function. Each Function takes the fp32 weights to return their gradients, and computes with the projections'
quantized copies. In the shapes below, B is the batch size, T the sequence length and D the hidden size.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rampbert.kernels.fp8.activations import Activation
from rampbert.kernels.fp8.cross_entropy import compute_cross_entropy, write_logit_gradient
from rampbert.kernels.fp8.layer_norm import add_and_normalize, compute_norm_gradients
from rampbert.kernels.fp8.projection import Fp8Matrix, Fp8Projection, quantize

type Gradients = tuple[Tensor | None, ...]


class Fp8Linear(torch.autograd.Function):
    """`F.linear`, from [..., K] to [..., N], with separate kernels for the casts."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, projection: Fp8Projection) -> Tensor:
        x_fp8 = _quantize_input(x, projection)
        ctx.projection, ctx.input_shape = projection, x.shape
        ctx.save_for_backward(x_fp8.transposed)
        return _unflatten(projection.compute_output(x_fp8, _get_compute_dtype(x), bias), x.shape[:-1])

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> Gradients:
        d_out_fp8 = _quantize_gradient(d_out, ctx.projection)
        d_x, d_weight = ctx.projection.compute_gradients(d_out_fp8, *ctx.saved_tensors, d_out.dtype)
        d_bias = d_out.reshape(-1, d_out.size(-1)).sum(0, dtype=torch.float32) if ctx.needs_input_grad[2] else None
        return d_x.reshape(ctx.input_shape), d_weight, d_bias, None


@dataclass(frozen=True)
class Sublayer:
    """`second(activation(first(norm(x))))`: half of a pre-norm block."""

    eps: float
    first: Fp8Projection
    activation: Activation
    second: Fp8Projection


class Fp8Sublayer(torch.autograd.Function):
    """Return the residual stream `x + addend` [B, T, D], and the Sublayer's output on it.

    Both residual sums are fused with the norm: that of the previous sublayer's output, `addend`, in the forward pass,
    and that of the stream's two gradients in the backward pass.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, addend: Tensor | None, norm_weight: Tensor | None, first_weight: Tensor,
        second_weight: Tensor, sublayer: Sublayer,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        first, activation, second, dtype = sublayer.first, sublayer.activation, sublayer.second, _get_compute_dtype(x)
        normalized = first.allocate_input(x.shape[:-1].numel())
        addend = None if addend is None else addend.flatten(0, 1)
        stream = add_and_normalize(x.flatten(0, 1), addend, norm_weight, sublayer.eps, normalized, first.backend)
        hidden = _unflatten(first.compute_output(normalized, dtype), x.shape[:-1])
        token_shape = activation.get_token_shape(hidden)
        activated = second.allocate_input(token_shape.numel())
        saved = activation.write_output(hidden, activated)
        ctx.sublayer = sublayer
        ctx.save_for_backward(stream, norm_weight, normalized.transposed, hidden, activated.transposed, *saved)
        return stream.view(x.shape), _unflatten(second.compute_output(activated, dtype), token_shape)

    @staticmethod
    def backward(ctx: Any, d_stream: Tensor, d_out: Tensor) -> Gradients:
        stream, norm_weight, normalized, hidden, activated, *saved = ctx.saved_tensors
        first, activation, second = ctx.sublayer.first, ctx.sublayer.activation, ctx.sublayer.second
        d_activated, d_second = second.compute_gradients(_quantize_gradient(d_out, second), activated, hidden.dtype)
        d_hidden = first.allocate_gradient(len(stream))
        activation.write_gradient(hidden, saved, d_activated, d_hidden)
        d_normalized, d_first = first.compute_gradients(d_hidden, normalized, hidden.dtype)
        d_x, d_norm_weight = compute_norm_gradients(
            stream, norm_weight, ctx.sublayer.eps, d_normalized, d_stream.flatten(0, 1), first.backend
        )
        d_x = d_x.view(d_stream.shape)
        return d_x, d_x if ctx.needs_input_grad[1] else None, d_norm_weight, d_first, d_second, None


class Fp8MlmLoss(torch.autograd.Function):
    """`mlm_loss`, with its arguments and shapes."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor, labels: Tensor, projection: Fp8Projection
    ) -> Tensor:
        hidden_fp8 = _quantize_input(hidden, projection)
        logits = projection.compute_output(hidden_fp8, _get_compute_dtype(hidden), bias)
        loss, logsumexp = compute_cross_entropy(logits, labels, projection.backend)
        ctx.projection = projection
        ctx.save_for_backward(hidden_fp8.transposed, logits, labels, logsumexp)
        return loss

    @staticmethod
    def backward(ctx: Any, d_loss: Tensor) -> Gradients:
        projection, (hidden, logits, labels, logsumexp) = ctx.projection, ctx.saved_tensors
        d_logits = projection.allocate_gradient(len(logits))
        d_bias = write_logit_gradient(logits, labels, logsumexp, d_loss, d_logits, projection.backend)
        return *projection.compute_gradients(d_logits, hidden, logits.dtype), d_bias, None, None


def _get_compute_dtype(x: Tensor) -> torch.dtype:
    return torch.get_autocast_dtype(x.device.type) if torch.is_autocast_enabled(x.device.type) else x.dtype


def _unflatten(matrix: Tensor, token_shape: torch.Size) -> Tensor:
    """Contiguous and detached: autograd forbids in-place operations on a view that a Function returns."""
    return matrix.contiguous().view(*token_shape, -1).detach()


def _quantize_input(x: Tensor, projection: Fp8Projection) -> Fp8Matrix:
    quantize(x, target := projection.allocate_input(x.shape[:-1].numel()), projection.backend)
    return target


def _quantize_gradient(d_out: Tensor, projection: Fp8Projection) -> Fp8Matrix:
    quantize(d_out, target := projection.allocate_gradient(d_out.shape[:-1].numel()), projection.backend)
    return target
