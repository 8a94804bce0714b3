from functools import partial

import pytest
import torch
import torch.nn.functional as F
from helpers import DEVICE

from rampbert.kernels.dispatch import register_triton_operators
from rampbert.kernels.mlm_loss import mlm_loss, mlm_loss_reference

kernel_module = pytest.importorskip("rampbert.kernels.mlm_loss_triton", exc_type=ModuleNotFoundError)
register_triton_operators()
TOLERANCES = {torch.float32: 1e-5, torch.float16: 3e-3} | ({torch.bfloat16: 2e-2} if DEVICE == "cuda" else {})


def run_forward_backward(function, inputs, labels):
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    loss = function(*inputs, labels)
    return [loss, *torch.autograd.grad(loss * 0.37, inputs)]


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("label_count, d_model, vocab_size", [(1, 3, 5), (23, 17, 131), (9, 8, 8192), (7, 8, 20_001)])
@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_backend_matches_reference(backend, label_count, d_model, vocab_size, dtype, monkeypatch):
    monkeypatch.setattr(kernel_module, "MAX_LOGITS_PER_CHUNK", 4 * vocab_size)
    sizes = [(label_count, d_model), (vocab_size, d_model), (vocab_size,)]
    inputs = [torch.randn(size, device=DEVICE) * 0.7 for size in sizes]
    labels = torch.randint(vocab_size, (label_count,), device=DEVICE)
    labels[0], labels[2::3] = vocab_size - 1, -100
    with torch.autocast(DEVICE, dtype, enabled=dtype != torch.float32):
        actual = run_forward_backward(partial(mlm_loss, backend=backend), inputs, labels)
    for result, expected in zip(actual, run_forward_backward(mlm_loss_reference, inputs, labels), strict=True):
        assert (result - expected).norm() <= TOLERANCES[dtype] * expected.norm()


@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_loss_and_gradients_are_zero_when_all_labels_are_ignored(backend):
    inputs = [torch.randn(size, device=DEVICE) for size in [(3, 4), (9, 4), (9,)]]
    results = run_forward_backward(partial(mlm_loss, backend=backend), inputs, torch.full((3,), -100, device=DEVICE))
    assert all((tensor == 0).all() for tensor in results)


def test_logit_offsets_do_not_overflow_int32():
    """The first, middle and last rows of 65,537 × 32,768 logits. On a CPU, the others are never paged in."""
    logits = torch.empty(65_537, 32_768, dtype=torch.float16, device=DEVICE)[::32_768]
    logits.copy_(torch.randn(3, 32_768))
    labels, reference = torch.tensor([1, 2, 32_767], device=DEVICE), logits.float().requires_grad_()
    expected = F.cross_entropy(reference, labels, reduction="none")
    expected.sum().backward()
    torch.testing.assert_close(kernel_module.launch_cross_entropy(logits, labels), expected)
    torch.testing.assert_close(logits, reference.grad.half())
