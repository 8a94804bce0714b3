"""Runs limited by `train.max_minutes`."""

from types import SimpleNamespace

import numpy as np
import pytest
from helpers import get_metric_values, run_cli_json, train_until, write_config_file

import rampbert
from rampbert import UserError
from rampbert.config import TrainConfig
from rampbert.config.schema import UNBOUNDED_SEQUENCE_COUNT
from rampbert.training.runtime import resolve_runtime
from rampbert.training.schedule.batch_sizes import compute_batch_sizes
from rampbert.training.train_step import TrainStep

TIME_BUDGET = {"train__max_minutes": 1, "train__max_steps": None, "train__epochs": None}


@pytest.fixture
def mock_clock(monkeypatch):
    """Each sequence takes 50 ms, and the first step of each start takes 10 s more to compile."""
    state, call = SimpleNamespace(now=100.0), TrainStep.__call__

    def advance_clock_and_step(train_step, batches, batch_size, *args):
        state.now += 0.05 * batch_size + vars(train_step).setdefault("compile_seconds", 10)
        train_step.compile_seconds = 0
        return call(train_step, batches, batch_size, *args)

    monkeypatch.setattr(TrainStep, "__call__", advance_clock_and_step)
    monkeypatch.setattr("rampbert.training.trainer.time.monotonic", lambda: state.now)
    return state


def test_all_schedules_follow_elapsed_time(make_tiny_config, mock_clock):
    run = rampbert.train(
        make_tiny_config(train__mask_prob=0.4, train__final_mask_prob=0.1, train__pct_start=0.25, **TIME_BUDGET)
    )
    records = [record for record in run.metrics if "lr" in record]
    assert run.finished and 50 < mock_clock.now - 100 < 60
    start_seconds, end_seconds = records[1]["elapsed_s"], records[-1]["elapsed_s"]
    for record in records[2:]:
        fraction = (record["elapsed_s"] - start_seconds) / (end_seconds - start_seconds)
        assert record["lr"] == pytest.approx(np.interp(fraction, [0, 0.25, 1], [3e-3 / 25, 3e-3, 0]), abs=1e-4)
        assert record["mask_prob"] == pytest.approx(0.4 - 0.3 * fraction, abs=0.01)
    sizes = get_metric_values(records, "batch_size")
    assert sizes == sorted(sizes) and (sizes[0], sizes[-1]) == (4, 16) and records[-1]["lr"] < 1e-7


def test_elapsed_time_is_restored_on_resume(make_tiny_config, mock_clock):
    config = make_tiny_config(run__dir="run", **TIME_BUDGET)
    train_until(config, 40)
    mock_clock.now += 5000
    learning_rates = get_metric_values(rampbert.train(config).metrics, "lr")
    assert 50 < mock_clock.now - 5100 < 60
    # Recompiling must not advance the schedule.
    assert learning_rates[39] == pytest.approx(learning_rates[40], rel=0.01)


@pytest.mark.parametrize("budget, field, value", [("max_steps", "step", 9), ("max_tokens", "tokens", 1600)])
def test_smaller_step_or_token_budget_takes_precedence(make_tiny_config, mock_clock, budget, field, value):
    run = rampbert.train(make_tiny_config(**TIME_BUDGET | {f"train__{budget}": value}))
    last = [record for record in run.metrics if "lr" in record][-1]
    assert 0.8 * value <= last[field] <= value and last["lr"] < 1e-7


def test_adaptive_batch_size_grows_under_a_time_budget(make_tiny_config, mock_clock):
    run = rampbert.train(make_tiny_config(train__batch_size_anneal_shape="adaptive", **TIME_BUDGET))
    sizes = get_metric_values(run.metrics, "batch_size")
    assert sizes == sorted(sizes) and sizes[49] == 4 < sizes[-1] and 50 < mock_clock.now - 100 < 60
    assert get_metric_values(run.metrics, "lr")[-1] < 1e-7


def test_insufficient_time_budget_raises(make_tiny_config, mock_clock):
    with pytest.raises(UserError, match="max_minutes.*no time to train"):
        rampbert.train(make_tiny_config(**TIME_BUDGET | {"train__max_minutes": 0.1}))


def test_plan_indexes_time_budget_by_elapsed_seconds(make_tiny_config, capsys):
    config_path = write_config_file(make_tiny_config(**TIME_BUDGET))
    schedule = run_cli_json(capsys, "plan", config_path, "--plot", "plan.png")["schedule"]
    assert [(record["elapsed_s"], record["batch_size"]) for record in (schedule[0], schedule[-1])] == [(0, 4), (60, 16)]


def test_batch_size_warmup_by_time_matches_warmup_by_steps():
    config = TrainConfig(micro_batch_size=32, max_batch_size=512)
    sizes = compute_batch_sizes(config, 10**6).to_array()
    unbounded = compute_batch_sizes(config, UNBOUNDED_SEQUENCE_COUNT)
    sizes_by_time = [unbounded.get_size_at(fraction) for fraction in (np.cumsum(sizes) - sizes) / sizes.sum()]
    assert np.abs(sizes_by_time - sizes).max() <= 32 and np.mean(sizes_by_time == sizes) > 0.95


@pytest.mark.parametrize(
    "setting, minutes, compiled",
    [(None, None, True), (None, 3, False), (None, 4, True), (True, 1, True), (False, 9, False)],
)
def test_compile_is_disabled_by_default_for_short_time_budgets(make_tiny_config, setting, minutes, compiled):
    assert resolve_runtime(make_tiny_config(run__compile=setting).run, minutes).compiled == compiled
