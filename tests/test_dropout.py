import pytest
import torch

from rampbert.kernels.dropout import dropout


def run_compiled_dropout(x, p):
    return torch.compile(dropout, dynamic=False)(x, p)


@pytest.mark.parametrize("dropout_function", [dropout, run_compiled_dropout])
def test_mask_elements_are_independent_with_dropout_probability(dropout_function):
    x = torch.ones(64, 129, 131, requires_grad=True)
    out, second_out = dropout_function(x, 0.25), dropout_function(x, 0.25)
    torch.testing.assert_close(out.unique(), torch.tensor([0, 4 / 3]))
    torch.testing.assert_close(torch.autograd.grad(out.sum(), x)[0], out)

    first, second = ((mask.detach().flatten() - 1) * 3**0.5 for mask in (out, second_out))  # mean 0, variance 1
    tolerance = 4.5 / x.numel() ** 0.5
    assert first.mean().abs() < tolerance and (first * second).mean().abs() < tolerance
    index = torch.arange(2**20)
    for bit in range(20):
        assert (first * first.roll(2**bit)).mean().abs() < tolerance
        assert (first[index] * first[index ^ 2**bit]).mean().abs() < 1.5 * tolerance


def test_mask_is_determined_by_seed():
    masks = [(torch.manual_seed(seed), dropout(torch.ones(100), 0.5))[1] for seed in (1, 1, 2)]
    assert masks[0].equal(masks[1]) and not masks[0].equal(masks[2])
