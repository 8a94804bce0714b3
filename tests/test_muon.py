import copy

import pytest
import torch
from helpers import create_small_model, train_until
from test_train_step import create_batch, create_train_step, split_batch

import rampbert
from rampbert import UserError
from rampbert.optim.muon import Muon


def test_muon_matches_torch_muon_and_adamw(monkeypatch):
    monkeypatch.setattr("rampbert.optim.muon.get_best_precision", lambda _: "bf16")
    model = create_small_model()
    reference, initial_model = copy.deepcopy(model), copy.deepcopy(model)
    train_step = create_train_step(model, optimizer="muon", muon_lr_scale=10, max_grad_norm=0.05, muon_weight_decay=0.5)
    muon_parameters = [p for p in reference.blocks.parameters() if p.ndim == 2] + [reference.head.dense.weight]
    adamw_groups = [
        group | {"params": [p for p in group["params"] if p not in set(muon_parameters)]}
        for group in reference.get_optim_groups(0.1)
    ]
    optimizers = [
        torch.optim.Muon(muon_parameters, 0.01, 0.5),
        torch.optim.AdamW(adamw_groups, 1e-3, (0.9, 0.98), 1e-4),
    ]
    for _ in range(3):
        batch = create_batch(1, 3, 3, 2)
        train_step(split_batch(batch))
        train_step.optimizer.load_state_dict(copy.deepcopy(train_step.optimizer.state_dict()))
        reference.zero_grad()
        reference(**batch).backward()
        torch.nn.utils.clip_grad_norm_(reference.parameters(), 0.05)
        for optimizer in optimizers:
            optimizer.step()
    for actual, expected, initial in zip(
        model.parameters(), reference.parameters(), initial_model.parameters(), strict=True
    ):
        assert (actual - expected).norm() < 0.03 * (expected - initial).norm()  # Muon orthogonalizes in bf16


def test_branch_rejects_switch_from_adamw_to_muon(make_tiny_config):
    parent = train_until(make_tiny_config(), 2)
    with pytest.raises(UserError, match="train.optimizer"):
        rampbert.train(make_tiny_config(train__optimizer="Muon", run__branch_from=parent.dir))


def test_muon_uses_fp32_matmuls_without_native_bf16(monkeypatch):
    monkeypatch.setattr("rampbert.optim.muon.get_best_precision", lambda _: "fp32")
    train_step = create_train_step(create_small_model(), optimizer="Muon")
    with torch.profiler.profile(record_shapes=True) as profile:
        train_step([create_batch(3)])
    matmuls = [event for event in profile.events() if event.name == "aten::baddbmm"]
    assert {dtype for event in matmuls for dtype in event.input_dtypes[:3]} == {"float"}


def step_muon(gradients, normalize_rows=False):
    """Return the weights after a step on each [count, rows, columns] of `gradients`, and the optimizer."""
    weights = [torch.nn.Parameter(torch.zeros_like(gradient)) for gradient in gradients[0]]
    optimizer = Muon(weights, lr=1.0, weight_decay=0.0, momentum=0.95, normalize_rows=normalize_rows)
    for step_gradients in gradients:
        for weight, gradient in zip(weights, step_gradients, strict=True):
            weight.grad = gradient.clone()
        optimizer.step()
    return torch.stack(weights).detach(), optimizer


@pytest.mark.parametrize("shape", [(16, 48), (48, 16), (16, 16), (1, 8)])
@pytest.mark.parametrize("max_stack_elements", [1, 1 << 25])
def test_each_matrix_of_a_stack_matches_torch_muon(monkeypatch, shape, max_stack_elements):
    monkeypatch.setattr("rampbert.optim.muon.MAX_STACK_ELEMENTS", max_stack_elements)
    gradients = torch.randn(2, 3, *shape) * torch.tensor([1e-3, 1, 1e3])[:, None, None]
    for actual, matrix_gradients in zip(step_muon(gradients)[0], gradients.unbind(1), strict=True):
        expected = torch.nn.Parameter(torch.zeros(shape))
        optimizer = torch.optim.Muon([expected], lr=1.0, weight_decay=0)
        for expected.grad in matrix_gradients:
            optimizer.step()
        assert (actual - expected).norm() < 0.06 * expected.norm()


def test_row_normalization_equalizes_rows_and_keeps_the_norm():
    gradients = torch.randn(1, 2, 48, 16) * torch.logspace(-2, 0, 48)[:, None]
    plain, normalized = step_muon(gradients)[0], step_muon(gradients, normalize_rows=True)[0]
    expected = plain / plain.norm(dim=2, keepdim=True) * plain.norm(dim=(1, 2), keepdim=True) / 48**0.5
    torch.testing.assert_close(normalized, expected)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_skipped_step_changes_neither_weights_nor_state(value):
    _, optimizer = step_muon(torch.randn(1, 2, 8, 4), normalize_rows=True)
    group = optimizer.param_groups[0]
    group["weight_decay"], before = 0.1, copy.deepcopy([group["params"], optimizer.state_dict()["state"]])
    group["params"][0].grad[0, 0] = value
    optimizer.grad_scale, optimizer.found_inf = torch.tensor(value), torch.tensor(1.0)
    optimizer.step()
    torch.testing.assert_close([group["params"], optimizer.state_dict()["state"]], before, atol=0, rtol=0)


def test_step_reads_no_value_on_the_host():
    train_step = create_train_step(create_small_model(), optimizer="Muon", muon_normalize_rows=True)
    muon = train_step.optimizer.optimizers[1]
    weights = [torch.nn.Parameter(torch.empty(8, 4, device="meta")) for _ in range(2)]  # reading one would raise
    for weight in weights:
        weight.grad = torch.empty_like(weight)
    muon.param_groups[0]["params"] = weights
    muon.grad_scale = muon.found_inf = torch.empty((), device="meta")
    muon.step()
    assert train_step.optimizer.defaults["fused"] and set(muon.state[weights[1]]) == {"momentum_buffer", "row_variance"}
