import pytest
import torch
import torch.nn.functional as F
from helpers import DEVICE
from torch.utils.flop_counter import FlopCounterMode

from rampbert.kernels.attention import attention, attention_reference, compute_rope_table
from rampbert.kernels.dispatch import register_triton_operators

# The interpreter's bf16 arithmetic is incorrect, so bf16 is tested only on a GPU.
TOLERANCES = {torch.float32: 2e-5, torch.float16: 6e-3} | ({torch.bfloat16: 5e-2} if DEVICE == "cuda" else {})


def run_forward_backward(function, qkv, d_out, **options):
    qkv = qkv.detach().requires_grad_()
    out = function(qkv, **options)
    return out.float(), torch.autograd.grad(out, qkv, d_out.to(out.dtype))[0].float()


def run_triton_attention(qkv, **options):
    pytest.importorskip("triton")
    register_triton_operators()
    return attention(qkv, backend="triton", **options)


def make_inputs(seq_len, head_dim, features, window_radius=None, dtype=torch.float32):
    qkv = torch.randn(2, seq_len, 3, 2, head_dim, device=DEVICE).to(dtype)
    options = {"window_radius": window_radius}
    if "rope" in features:
        options["rope"] = compute_rope_table(seq_len, head_dim, 100.0, DEVICE)
    if "padding" in features:  # the second sequence is all padding
        options["key_mask"] = torch.arange(seq_len, device=DEVICE) < torch.tensor([[seq_len // 2], [0]], device=DEVICE)
    if "documents" in features:
        options["document_ids"] = (torch.rand(2, seq_len, device=DEVICE) < 0.05).cumsum(1, dtype=torch.int32)
    if "shuffled" in features:  # a document need not be contiguous
        options["document_ids"] = options["document_ids"].roll(70, 1)
    return qkv, torch.randn(2, seq_len, 2, head_dim, device=DEVICE), options


CASES = [
    (1, 8, "rope", None),
    (17, 7, "", None),
    (64, 64, "rope", None),
    (128, 32, "rope documents", None),
    (77, 24, "rope padding", None),
    (128, 64, "rope padding documents", 9),
    (200, 16, "rope", 5),
    (192, 80, "padding documents rope", 40),
    (160, 8, "documents padding", None),
    (160, 8, "documents shuffled", None),
    (520, 4, "rope", 64),
]


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("seq_len, head_dim, features, window_radius", CASES)
def test_triton_kernel_matches_reference(seq_len, head_dim, features, window_radius, dtype):
    qkv, d_out, options = make_inputs(seq_len, head_dim, features, window_radius, dtype)
    expected = run_forward_backward(attention_reference, qkv.float(), d_out, **options)
    actual = run_forward_backward(run_triton_attention, qkv, d_out, **options)
    torch.testing.assert_close(actual, expected, atol=TOLERANCES[dtype], rtol=0)


@pytest.mark.parametrize("seq_len, head_dim, features, window_radius", CASES)
def test_sdpa_matches_reference(seq_len, head_dim, features, window_radius):
    qkv, d_out, options = make_inputs(seq_len, head_dim, features, window_radius)
    expected = run_forward_backward(attention_reference, qkv, d_out, **options)
    actual = run_forward_backward(attention_reference, qkv, d_out, use_sdpa=True, **options)
    torch.testing.assert_close(actual, expected)


def test_document_mask_matches_separate_attention_per_document():
    qkv, _, _ = make_inputs(9, 8, "")
    document_ids = torch.tensor([[0] * 4 + [1] * 5] * 2, device=DEVICE)
    per_document = [F.scaled_dot_product_attention(*x.permute(2, 0, 3, 1, 4)) for x in qkv.split([4, 5], dim=1)]
    expected = torch.cat(per_document, 2).transpose(1, 2)
    torch.testing.assert_close(attention_reference(qkv, document_ids=document_ids), expected)


@pytest.mark.parametrize("size, dtype", [(70, torch.float32), (60, torch.float16)], ids=str)
def test_dropout_uses_one_mask_forward_and_backward(size, dtype):
    qkv, d_out, _ = make_inputs(size, size, "", dtype=dtype)
    probe = torch.zeros_like(qkv)
    probe[:, :, 2] = torch.eye(size)[:, None]  # one-hot values put the attention weights in the output
    torch.manual_seed(1)
    keep_mask = (run_triton_attention(probe, dropout=0.25) > 0).transpose(1, 2)
    assert keep_mask.float().mean().item() == pytest.approx(0.75, abs=0.015)
    assert len({tuple(row) for row in keep_mask.flatten(0, 2).tolist()}) == 2 * 2 * size

    def attend_with_fixed_mask(qkv):
        q, k, v = qkv.permute(2, 0, 3, 1, 4)
        return ((q @ k.mT / size**0.5).softmax(-1) * keep_mask / 0.75 @ v).transpose(1, 2)

    torch.manual_seed(1)
    actual = run_forward_backward(run_triton_attention, qkv, d_out, dropout=0.25)
    expected = run_forward_backward(attend_with_fixed_mask, qkv.float(), d_out)
    torch.testing.assert_close(actual, expected, atol=TOLERANCES[dtype], rtol=0)


@pytest.mark.parametrize("seq_len, head_dim, features, window_radius", CASES)
def test_selected_queries_match_the_reference(seq_len, head_dim, features, window_radius):
    qkv, d_out, options = make_inputs(seq_len, head_dim, features, window_radius)
    keep = torch.randint(seq_len, (2, 5), device=DEVICE)
    index = ([[0], [1]], keep)
    expected = run_forward_backward(lambda qkv: attention_reference(qkv, **options)[index], qkv, d_out[index])
    torch.testing.assert_close(run_forward_backward(attention, qkv, d_out[index], keep=keep, **options), expected)


@pytest.mark.skipif(DEVICE != "cpu", reason="only a CPU computes windows in blocks")
@pytest.mark.parametrize(
    "seq_len, head_dim, features, window_radius",
    [
        (128, 64, "rope padding documents", 9),
        (200, 16, "rope", 5),
        (520, 4, "rope", 64),
        (96, 8, "padding documents", 3),
        (48, 8, "", 4),
    ],
)
def test_blockwise_windows_match_the_reference_with_fewer_flops(seq_len, head_dim, features, window_radius):
    qkv, d_out, options = make_inputs(seq_len, head_dim, features, window_radius)
    with FlopCounterMode(display=False) as reference_counter:
        expected = run_forward_backward(attention_reference, qkv, d_out, **options)
    with FlopCounterMode(display=False) as counter:
        torch.testing.assert_close(run_forward_backward(attention, qkv, d_out, **options), expected)
    assert counter.get_total_flops() <= reference_counter.get_total_flops() / 2


def test_local_attention_flops_scale_with_window_size():
    with FlopCounterMode(display=False) as counter:
        attention(torch.randn(1, 512, 3, 1, 8), window_radius=64)
    assert counter.get_total_flops() == 2 * 2 * 512 * (3 * 64) * 8
