import torch
import torch.nn.functional as F

from rampbert.kernels.gelu import RationalGelu


def test_rational_gelu_and_its_gradient_are_accurate_to_fp32_precision():
    x = torch.cat([torch.linspace(-12, 12, 100_001), torch.tensor([-300.0, 300.0])]).requires_grad_()
    x_fp64 = x.detach().double().requires_grad_()
    actual, expected = RationalGelu.apply(x), F.gelu(x_fp64)
    (actual.sum() + expected.sum()).backward()
    assert ((actual - expected).abs() <= 3e-7 * x.abs()).all()
    assert (x.grad - x_fp64.grad).abs().max() < 6e-7


def test_gelu_propagates_nan():
    assert RationalGelu.apply(torch.tensor([torch.nan])).isnan()
