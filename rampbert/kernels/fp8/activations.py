"""What a sublayer computes between its two projections: attention, or GeGLU. Both directions write an Fp8Matrix.

In the shapes below, B is the batch size, T the sequence length, and `hidden` [B, T, N] the first projection's output.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from rampbert.kernels.attention import attention
from rampbert.kernels.dispatch import Backend
from rampbert.kernels.fp8.projection import Fp8Matrix, quantize
from rampbert.kernels.geglu import geglu

type SavedTensors = tuple[Tensor | None, ...]


@dataclass
class Activation(ABC):
    """The reference implementation: call the function and quantize. The backward pass calls it again."""

    backend: Backend

    @abstractmethod
    def __call__(self, hidden: Tensor) -> Tensor:
        """The unquantized output."""

    def get_token_shape(self, hidden: Tensor) -> torch.Size:
        """The leading dimensions of the output."""
        return hidden.shape[:-1]

    def write_output(self, hidden: Tensor, target: Fp8Matrix) -> SavedTensors:
        """Return the tensors that `write_gradient` needs besides `hidden`."""
        quantize(self(hidden), target, self.backend)
        return ()

    def write_gradient(self, hidden: Tensor, saved: SavedTensors, d_out: Tensor, target: Fp8Matrix) -> None:
        """Write the gradient of `hidden`, given that of the output, whose tokens are flattened."""
        with torch.enable_grad():
            output = self(hidden := hidden.detach().requires_grad_())
        quantize(torch.autograd.grad(output, hidden, d_out.reshape(output.shape))[0], target, self.backend)


class GegluActivation(Activation):
    def __call__(self, hidden: Tensor) -> Tensor:
        return geglu(hidden)

    def write_output(self, hidden: Tensor, target: Fp8Matrix) -> SavedTensors:
        if self.backend == "torch":
            return super().write_output(hidden, target)
        from rampbert.kernels.geglu_triton import launch_geglu

        launch_geglu(hidden, None, target)
        return ()

    def write_gradient(self, hidden: Tensor, saved: SavedTensors, d_out: Tensor, target: Fp8Matrix) -> None:
        if self.backend == "torch":
            return super().write_gradient(hidden, saved, d_out, target)
        from rampbert.kernels.geglu_triton import launch_geglu

        launch_geglu(hidden, d_out, target)


@dataclass
class AttentionActivation(Activation):
    """`attention` without dropout. The fields are its arguments."""

    attention_backend: Backend
    head_count: int
    rope: Tensor | None
    key_mask: Tensor | None
    document_ids: Tensor | None
    window_radius: int | None
    keep: Tensor | None

    def __call__(self, hidden: Tensor) -> Tensor:
        inputs = self._get_inputs(hidden)
        return attention(*inputs, self.window_radius, 0.0, self.keep, self.attention_backend).flatten(2)

    def get_token_shape(self, hidden: Tensor) -> torch.Size:
        return hidden.shape[:-1] if self.keep is None else self.keep.shape

    def write_output(self, hidden: Tensor, target: Fp8Matrix) -> SavedTensors:
        if self.attention_backend == "torch" or self.keep is not None:
            return super().write_output(hidden, target)
        from rampbert.kernels.triton_attention.custom_op import launch_forward

        return launch_forward(*self._get_inputs(hidden), None, self.window_radius, 0.0, target)

    def write_gradient(self, hidden: Tensor, saved: SavedTensors, d_out: Tensor, target: Fp8Matrix) -> None:
        if not saved:
            return super().write_gradient(hidden, saved, d_out, target)
        from rampbert.kernels.triton_attention.custom_op import launch_backward

        out, logsumexp = saved
        launch_backward(*self._get_inputs(hidden), None, out, logsumexp, d_out, self.window_radius, 0.0, target)

    def _get_inputs(self, hidden: Tensor) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
        return hidden.unflatten(-1, (3, self.head_count, -1)), self.rope, self.key_mask, self.document_ids
