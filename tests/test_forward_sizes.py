import json

import pytest
import torch
from helpers import assert_same_run, get_metric_values, load_weights, train_until
from hypothesis import given
from hypothesis import strategies as st

import rampbert
from rampbert.training import forward_sizes
from rampbert.training.forward_sizes import split_into_passes

WIDE_RAMP = {"train__max_batch_size": 64, "train__max_steps": 12, "train__eps": 1e-5}


def read_forward_sizes(run):
    return json.loads((run.dir / "run.json").read_text())["forward"]["sizes"]


@pytest.fixture
def pass_sizes(monkeypatch):
    """The size of each training pass so far."""
    sizes, forward = [], rampbert.BERT.forward

    def record_and_forward(model, **batch):
        sizes.extend([len(batch["input_ids"])] * model.training)
        return forward(model, **batch)

    monkeypatch.setattr(rampbert.BERT, "forward", record_and_forward)
    return sizes


@given(st.integers(1, 5), st.integers(0, 5), st.integers(1, 100), st.booleans())
def test_passes_cover_the_step_with_the_given_sizes(unit, doublings, multiple, is_split_required):
    sizes = [unit << power for power in range(doublings, -1, -1)]
    passes = split_into_passes(unit * multiple, sizes, is_split_required)
    assert sum(passes) == unit * multiple and set(passes) <= set(sizes)
    if not is_split_required:  # the fewest possible
        assert len(passes) == (multiple >> doublings) + (multiple % (1 << doublings)).bit_count()
    elif multiple > 1 and doublings:
        assert len(passes) > 1


@pytest.mark.parametrize("optimizer", ["AdamW", "Muon"])
def test_forward_size_does_not_change_losses(make_tiny_config, pass_sizes, monkeypatch, optimizer):
    monkeypatch.setattr("torch.cpu.get_capabilities", dict)  # Muon in fp32
    merged = rampbert.train(make_tiny_config(train__optimizer=optimizer, **WIDE_RAMP))
    assert sorted(set(pass_sizes), reverse=True) == read_forward_sizes(merged) == [64, 32, 16, 8, 4]
    for cap, expected_sizes in [(3, {2}), (4, {4}), (20, {4, 8, 16})]:
        pass_sizes.clear()
        capped = rampbert.train(make_tiny_config(train__optimizer=optimizer, run__max_rows_per_pass=cap, **WIDE_RAMP))
        assert set(pass_sizes) == expected_sizes
        for field in ("loss", "grad_norm", "val_loss"):
            expected = get_metric_values(merged.metrics, field)
            assert get_metric_values(capped.metrics, field) == pytest.approx(expected, rel=1e-4)
        torch.testing.assert_close(load_weights(capped.dir), load_weights(merged.dir), atol=1e-4, rtol=0)


def test_step_of_one_pass_is_split_at_intervals_to_measure_the_noise_scale(make_tiny_config, pass_sizes):
    run = rampbert.train(make_tiny_config(train__anneal_batch_size=False, train__max_steps=6))
    assert pass_sizes == [16, 16, 16, 16, 8, 8, 16]
    assert [record["step"] for record in run.metrics if "noise_scale" in record] == [5]


def test_largest_size_is_the_largest_that_fits(make_tiny_config, monkeypatch):
    for limit, expected_sizes in [(40, [32, 16, 8, 4]), (3, [2])]:
        monkeypatch.setattr(forward_sizes, "_fits_in_memory", lambda *args, limit=limit: args[-1] <= limit)
        assert read_forward_sizes(rampbert.train(make_tiny_config(**WIDE_RAMP))) == expected_sizes


def test_sampled_softmax_limits_a_pass_to_as_many_labels_as_negatives(make_tiny_config):
    run = rampbert.train(make_tiny_config(train__negatives=30, **WIDE_RAMP))  # 3 labels in a sequence
    assert read_forward_sizes(run) == [8, 4]


def test_resume_keeps_the_stored_sizes_unless_the_cap_changes(make_tiny_config, monkeypatch):
    options = WIDE_RAMP | {"model__dropout": 0.1}
    uninterrupted = rampbert.train(make_tiny_config(**options))
    for name in ("same", "capped"):
        train_until(make_tiny_config(run__dir=name, **options), 3)
    monkeypatch.setattr(forward_sizes, "_fits_in_memory", lambda *args: args[-1] <= 16)
    assert_same_run(rampbert.train(make_tiny_config(run__dir="same", **options)).dir, uninterrupted.dir)
    capped = rampbert.train(make_tiny_config(run__dir="capped", run__max_rows_per_pass=8, **options))
    assert read_forward_sizes(capped) == [8, 4]


def test_micro_batches_of_different_lengths_are_not_merged(make_tiny_config, pass_sizes):
    def get_dataloader(*args, **options):
        for index, batch in enumerate(rampbert.get_dataloader(*args, **options)):
            yield batch | {"input_ids": torch.nn.functional.pad(batch["input_ids"], (0, index // 3))}

    config = make_tiny_config(train__anneal_batch_size=False, train__max_steps=1)
    rampbert.Trainer(config, get_dataloader=get_dataloader).train()
    assert pass_sizes == [8, 4, 4]


def test_loader_that_ends_inside_a_step_is_an_error(make_tiny_config):
    def get_dataloader(*args, **options):
        return list(rampbert.get_dataloader(*args, **options))[:-1]

    with pytest.raises(rampbert.UserError, match="loader ended"):
        rampbert.Trainer(make_tiny_config(), get_dataloader=get_dataloader).train()
