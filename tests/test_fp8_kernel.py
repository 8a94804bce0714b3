"""The FP8 operations: the references against plain PyTorch, and each Triton kernel against its reference."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import DEVICE
from torch import nn

from rampbert.kernels.attention import compute_rope_table
from rampbert.kernels.dispatch import register_triton_operators
from rampbert.kernels.fp8.activations import AttentionActivation, GegluActivation
from rampbert.kernels.fp8.cross_entropy import compute_cross_entropy, write_logit_gradient
from rampbert.kernels.fp8.functions import Fp8Linear
from rampbert.kernels.fp8.layer_norm import add_and_normalize, compute_norm_gradients
from rampbert.kernels.fp8.projection import AMAX, GRADIENT, INPUT, Fp8Projection, quantize

pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(
    DEVICE == "cuda" and torch.cuda.get_device_capability() < (8, 9), reason="needs a GPU with FP8"
)
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
HALF = torch.bfloat16 if DEVICE == "cuda" else torch.float16  # the interpreter's bf16 arithmetic is incorrect


@pytest.fixture(autouse=True)
def correct_interpreter_cast(monkeypatch):
    """Triton's interpreter rounds to FP8 incorrectly (31.7 becomes 16), so it gets the GPU's saturating cast."""
    from triton.runtime import interpreter

    convert = interpreter._convert_float

    def convert_with_torch(array, source, target, rounding_mode):
        if not target.is_fp8():
            return convert(array, source, target, rounding_mode)
        dtype = E4M3 if target.is_fp8e4nv() else E5M2
        saturated = torch.from_numpy(np.array(array)).clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max)
        return saturated.to(dtype).view(torch.uint8).numpy()

    monkeypatch.setattr(interpreter, "_convert_float", convert_with_torch)
    register_triton_operators()


def create_projection(input_size, output_size, backend="torch", scales=(4.0, 256.0, 64.0)):
    scaling = torch.tensor([[1 / scale, scale, 0, 0] for scale in scales], device=DEVICE)
    return Fp8Projection(nn.Linear(input_size, output_size, device=DEVICE), scaling, backend)


def allocate_matrix(role, row_count, column_count):
    projection = create_projection(column_count, column_count)
    return (projection.allocate_input if role == INPUT else projection.allocate_gradient)(row_count)


def assert_holds(matrix, expected, tolerance=1e-5):
    """Assert that both layouts hold `expected`, rounded to FP8 after an error of up to `tolerance` × its amax."""
    expected = expected.detach().float().reshape(matrix.row_count, -1)
    data, amax = matrix.data.float(), expected.abs().max().item()
    assert torch.equal(data.T, matrix.transposed.float())
    expected = F.pad(expected, (0, data.size(1) - expected.size(1), 0, len(data) - len(expected))) * matrix.scaling[1]
    lower, upper = (
        (expected + sign * tolerance * amax * matrix.scaling[1]).to(matrix.data.dtype).float() for sign in (-1, 1)
    )
    assert ((lower <= data) & (data <= upper)).all()
    assert matrix.scaling[AMAX].item() == pytest.approx(amax, rel=tolerance)


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("role", [INPUT, GRADIENT])
@pytest.mark.parametrize("shape", [(1, 1), (64, 128), (70, 131)])
def test_quantize_rounds_to_nearest(shape, role, backend):
    x = (torch.randn(shape, device=DEVICE) * torch.rand(shape, device=DEVICE) ** 8).to(HALF)
    quantize(x, matrix := allocate_matrix(role, *shape), backend)
    assert_holds(matrix, x, tolerance=0)


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_quantize_clamps_propagates_nan_and_keeps_the_largest_amax(backend):
    matrix = allocate_matrix(INPUT, 1, 3)
    quantize(torch.tensor([[7.925, 500.0, -1e4]], device=DEVICE), matrix, backend)
    assert matrix.data.float()[0, :3].tolist() == [32.0, 448.0, -448.0]
    quantize(torch.tensor([[1.0, torch.nan, 1.0]], device=DEVICE), matrix, backend)
    assert matrix.data.float()[0, 1].isnan() and matrix.scaling[AMAX] == 1e4


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("sizes", [(32, 48, 64), (21, 50, 17)])
def test_linear_equals_fp32_matmuls_of_rounded_operands(sizes, backend):
    row_count, input_size, output_size = sizes
    projection = create_projection(input_size, output_size, backend)
    weight, bias = projection.module.parameters()
    quantize(weight.detach(), projection.weight, backend)
    x = torch.randn(1, row_count, input_size, device=DEVICE, dtype=HALF, requires_grad=True)
    d_out = torch.randn(1, row_count, output_size, device=DEVICE, dtype=HALF)
    output = Fp8Linear.apply(x, weight, bias, projection).mul_(1)  # as an in-place activation would
    actual = output, *torch.autograd.grad(output, (x, weight, bias), d_out)

    x8, weight8, d_out8 = (
        (tensor.float() * scale).to(dtype).float() / scale
        for tensor, scale, dtype in [(x[0], 4, E4M3), (weight, 256, E4M3), (d_out[0], 64, E5M2)]
    )
    expected = (x8 @ weight8.T + bias)[None], (d_out8 @ weight8)[None], d_out8.T @ x8, d_out[0].float().sum(0)
    torch.testing.assert_close(actual, expected, check_dtype=False, atol=5e-3, rtol=8e-3)


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("has_addend", [False, True])
@pytest.mark.parametrize("shape", [(3, 17), (70, 768)])
def test_layer_norm_matches_pytorch(shape, has_addend, backend):
    x, addend, d_normalized, d_residual = (torch.randn(4, *shape, device=DEVICE) + 0.5).to(HALF)
    weight = torch.randn(shape[1], device=DEVICE, requires_grad=True)
    matrix = allocate_matrix(INPUT, *shape)
    with torch.no_grad():
        total = add_and_normalize(x, addend if has_addend else None, weight, 1e-3, matrix, backend)
        actual = compute_norm_gradients(total, weight, 1e-3, d_normalized, d_residual, backend)
    assert torch.equal(total, x + addend if has_addend else x)
    normalized = F.layer_norm(total := total.float().requires_grad_(), shape[1:], weight, eps=1e-3)
    assert_holds(matrix, normalized)
    d_x, d_weight = torch.autograd.grad(normalized, (total, weight), d_normalized.float())
    torch.testing.assert_close(actual[0], (d_x + d_residual).to(HALF))
    torch.testing.assert_close(actual[1], d_weight, atol=1e-4, rtol=1e-4)


def assert_activation_matches(activation, reference, hidden, tolerance):
    expected = reference(leaf := hidden.float().requires_grad_())
    d_out = torch.randn_like(expected).to(hidden.dtype).flatten(0, 1)
    output = allocate_matrix(INPUT, *d_out.shape)
    gradient = allocate_matrix(GRADIENT, hidden.shape[:2].numel(), hidden.size(2))
    with torch.no_grad():
        activation.write_gradient(hidden, activation.write_output(hidden, output), d_out, gradient)
    assert_holds(output, expected, tolerance)
    assert_holds(gradient, torch.autograd.grad(expected, leaf, d_out.float().view_as(expected))[0], tolerance)


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("seq_len, ffn_size", [(32, 128), (37, 77)])
def test_geglu_matches_pytorch(seq_len, ffn_size, backend):
    hidden = 2 * torch.randn(2, seq_len, 2 * ffn_size, device=DEVICE)
    activation = GegluActivation(backend)
    assert_activation_matches(activation, lambda x: F.gelu(x[..., :ffn_size]) * x[..., ffn_size:], hidden, 1e-5)


@pytest.mark.parametrize("seq_len, head_dim, is_masked", [(128, 64, False), (77, 24, True), (192, 64, True)])
@pytest.mark.parametrize("has_keep", [False, True])
def test_attention_matches_reference(seq_len, head_dim, is_masked, has_keep):
    hidden = torch.randn(2, seq_len, 3 * 2 * head_dim, device=DEVICE).to(HALF)
    ids = (torch.rand(2, seq_len, device=DEVICE) < 0.05).cumsum(1, dtype=torch.int32)
    keep = torch.arange(10, device=DEVICE).view(2, 5) * 7 if has_keep else None
    masks = (ids != 1, ids, 20) if is_masked else (None, None, None)
    options = 2, compute_rope_table(seq_len, head_dim, 100.0, DEVICE), *masks, keep
    activation, reference = (AttentionActivation(backend, backend, *options) for backend in ("triton", "torch"))
    assert_activation_matches(activation, reference, hidden, 2 * torch.finfo(HALF).eps)


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("row_count, vocab_size", [(64, 256), (70, 301)])
def test_cross_entropy_matches_pytorch(row_count, vocab_size, backend):
    logits = (3 * torch.randn(row_count, vocab_size + 3, device=DEVICE)).to(HALF)[:, :vocab_size]
    labels, d_loss = torch.randint(vocab_size, (row_count,), device=DEVICE), torch.tensor(0.3, device=DEVICE)
    labels[1::5] = -100
    loss, logsumexp = compute_cross_entropy(logits, labels, backend)
    matrix = allocate_matrix(GRADIENT, row_count, vocab_size)
    d_bias = write_logit_gradient(logits, labels, logsumexp, d_loss, matrix, backend)
    expected = F.cross_entropy(leaf := logits.float().requires_grad_(), labels, reduction="sum")
    expected.backward(d_loss)
    torch.testing.assert_close((loss, d_bias), (expected, leaf.grad.sum(0)))
    assert_holds(matrix, leaf.grad)
