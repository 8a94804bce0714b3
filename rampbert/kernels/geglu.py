"""GeGLU, the gated GELU activation of the `modern` architecture's feed-forward layer."""

import torch
from torch import Tensor

from rampbert.kernels.dispatch import Backend
from rampbert.kernels.gelu import gelu


def geglu(x: Tensor, backend: Backend = "torch") -> Tensor:
    """Map `x` [..., 2 * F] to [..., F]: the GELU of the first half of the channels, times the second half."""
    if backend == "triton":
        return torch.ops.rampbert.geglu(x)
    gelu_input, gate = x.chunk(2, dim=-1)
    return gelu(gelu_input) * gate
