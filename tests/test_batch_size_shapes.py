"""The geometric and adaptive shapes, and what follows the batch size: the learning rate, beta2 and validation."""

import math
from itertools import pairwise

import numpy as np
import pytest
import torch
from helpers import assert_same_run, get_metric_values, train_until
from hypothesis import given
from hypothesis import strategies as st
from torch.optim.optimizer import register_optimizer_step_pre_hook

import rampbert
from rampbert import UserError
from rampbert.config import TrainConfig
from rampbert.training.schedule import Schedule
from rampbert.training.schedule.batch_sizes import compute_batch_sizes

ADAPTIVE = {"train__batch_size_anneal_shape": "adaptive", "train__max_steps": None, "train__max_tokens": 16 * 4 * 250}


def create_config(min_size, max_size, fraction=1.0, shape="geometric"):
    sizes = {"micro_batch_size": min_size, "max_batch_size": max_size, "batch_size_anneal_frac": fraction}
    return TrainConfig(batch_size_anneal_shape=shape, **sizes)


@given(st.integers(1, 9), st.integers(1, 40), st.floats(0.01, 1), st.integers(0, 100_000))
def test_geometric_sizes_never_shrink_and_use_the_budget(unit, multiple, fraction, budget):
    sizes = compute_batch_sizes(create_config(unit, unit * multiple, fraction), budget).to_array()
    assert sizes.sum() == budget - budget % unit
    assert (np.diff(sizes) >= 0).all() and (sizes % unit == 0).all() and (sizes <= unit * multiple).all()


@pytest.mark.parametrize("fraction", [0.5, 1])
def test_geometric_size_doubles_in_equal_numbers_of_sequences(fraction):
    batch_sizes = compute_batch_sizes(create_config(16, 256, fraction), 10**6)
    sizes = [batch_sizes.get_size_at(fraction * doublings / 4) for doublings in range(5)]
    assert sizes == [16, 32, 64, 128, 256]
    # The integral of 1 / size over the budget, for sizes that are not rounded.
    expected_steps = 10**6 / 16 * (fraction * (1 - 1 / 16) / math.log(16) + (1 - fraction) / 16)
    assert batch_sizes.step_count == pytest.approx(expected_steps, rel=0.07)


@pytest.mark.parametrize("max_steps", [1, 2, 7, 100])
def test_geometric_schedule_has_max_steps(make_tiny_config, prepared_directory, max_steps):
    config = make_tiny_config(train__batch_size_anneal_shape="geometric", train__max_steps=max_steps)
    assert len(rampbert.get_batch_size_schedule(config.train, prepared_directory)) == max_steps


def test_adaptive_size_follows_the_noise_scale_upwards_only():
    config = create_config(4, 32, shape="adaptive")
    schedule = Schedule(config, compute_batch_sizes(config, 1003))
    noise_scales, steps = {10: 1, 50: 200, 60: 100, 70: 350, 80: 100, 90: math.nan, 100: 1e9}, []
    while step := schedule.advance(0):
        steps.append(step)
        schedule.record_metrics({"noise_scale": torch.tensor(noise_scales.get(step.step, 100.0))})
    assert [step.batch_size for step in steps] == [4] * 70 + [12] * 30 + [32] * 11
    assert [step.is_last for step in steps].index(True) == len(steps) - 1
    assert steps[-1].lr == pytest.approx(config.max_lr / 25 / 1e4)


def test_adaptive_run_grows_and_resumes_exactly(make_tiny_config):
    uninterrupted = rampbert.train(make_tiny_config(**ADAPTIVE))
    sizes = get_metric_values(uninterrupted.metrics, "batch_size")
    first_growth = next(step for step, size in enumerate(sizes, start=1) if size > 4)
    assert sizes == sorted(sizes) and 1000 - sizes[-1] < sum(sizes) <= 1000
    for step in (first_growth - 6, first_growth - 1, first_growth + 1):
        train_until(make_tiny_config(run__dir="run", **ADAPTIVE), step)
    assert_same_run(rampbert.train(make_tiny_config(run__dir="run", **ADAPTIVE)).dir, uninterrupted.dir)


def test_adaptive_size_is_rejected_where_it_cannot_work(make_tiny_config, prepared_directory):
    with pytest.raises(UserError, match="adaptive.*not known in advance"):
        rampbert.get_batch_size_schedule(make_tiny_config(**ADAPTIVE).train, prepared_directory)
    with pytest.raises(UserError, match="adaptive.*train.micro_batch_size"):
        rampbert.train(make_tiny_config(train__micro_batch_size=1, **ADAPTIVE))


@pytest.mark.parametrize("optimizer", ["AdamW", "Muon"])
def test_optimizer_gets_the_scaled_learning_rate_and_beta2(make_tiny_config, optimizer):
    groups = []
    unscaled = rampbert.train(make_tiny_config())
    config = make_tiny_config(train__lr_batch_exponent=0.5, train__b2_half_life_tokens=640, train__optimizer=optimizer)

    def record_group(optimizer, *_):
        groups.extend([dict(optimizer.param_groups[0])] * isinstance(optimizer, torch.optim.AdamW))

    with register_optimizer_step_pre_hook(record_group):
        run = rampbert.train(config)
    sizes = np.array(get_metric_values(run.metrics, "batch_size"))
    expected = pytest.approx(list(get_metric_values(unscaled.metrics, "lr") * np.sqrt(sizes / 4)))
    assert [group["lr"] for group in groups] == get_metric_values(run.metrics, "lr") == expected
    assert [record["lr"] for record in rampbert.plan(config)["schedule"]] == expected
    assert math.prod(group["betas"][1] for group in groups) == pytest.approx(0.5 ** (sizes.sum() * 16 / 640))
    assert groups[0]["betas"] == (0.9, pytest.approx(0.5**0.1))


def test_learning_rate_factor_does_not_compound_in_a_recursive_scheduler(make_tiny_config):
    def get_optimizer_and_scheduler(model, _):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma=1)

    config = make_tiny_config(train__lr_batch_exponent=1)
    run = rampbert.Trainer(config, get_optimizer_and_scheduler=get_optimizer_and_scheduler).train()
    sizes = get_metric_values(run.metrics, "batch_size")
    assert get_metric_values(run.metrics, "lr") == pytest.approx([0.01 * size / 4 for size in sizes])


def test_validation_is_at_the_first_step_to_reach_each_multiple_of_tokens(make_tiny_config):
    run = rampbert.train(make_tiny_config(run__val_interval_tokens=384, run__val_interval=1))
    tokens = [0, *get_metric_values(run.metrics, "tokens")]
    expected = [step for step, (a, b) in enumerate(pairwise(tokens), start=1) if a // 384 < b // 384 or step == 8]
    assert [record["step"] for record in run.metrics if "val_loss" in record] == expected and 2 < len(expected) < 8
