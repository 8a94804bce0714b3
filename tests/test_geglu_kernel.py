import pytest
import torch
import torch.nn.functional as F
from helpers import DEVICE

from rampbert.kernels.dispatch import register_triton_operators
from rampbert.kernels.geglu import geglu

pytest.importorskip("triton")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, *[torch.bfloat16] * (DEVICE == "cuda")], ids=str)
@pytest.mark.parametrize("ffn_size", [1, 77, 1024, 1100])
def test_triton_kernel_matches_pytorch(ffn_size, dtype):
    x = (3 * torch.randn(3, 2, 2 * ffn_size, device=DEVICE)).to(dtype).transpose(0, 1).requires_grad_()
    d_out = torch.randn(ffn_size, device=DEVICE, dtype=dtype).expand(2, 3, ffn_size)
    register_triton_operators()
    actual = geglu(x, "triton")
    expected = (F.gelu(x[..., :ffn_size].double()) * x[..., ffn_size:].double()).to(dtype)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(out, x, d_out) for out in (actual, expected)))
