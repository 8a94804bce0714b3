import copy
import pickle

import pytest
from helpers import assert_same_run, run_cli_json, train_until
from hypothesis import given
from hypothesis import strategies as st

import rampbert
from rampbert import UserError, load_config
from rampbert.config.derived import derive_defaults

KEYS = ("micro_batch_size", "max_batch_size", "max_lr")
AUTO = {f"train__{key}": "auto" for key in KEYS} | {"train__batch_size_anneal_shape": "geometric"}


def get_values(train):
    return [getattr(train, key) for key in KEYS]


def derive(token_budget, name="base", **overrides):
    config = load_config(name, {key.replace("__", "."): value for key, value in overrides.items()})
    return derive_defaults(config, token_budget).train


@pytest.mark.parametrize("name", ["base", "small", "race", "bert-base"])
def test_built_in_configs_derive_their_values_and_still_hold_numbers(name):
    config = load_config(name)
    for equal_config in (config, load_config(config), copy.deepcopy(config), pickle.loads(pickle.dumps(config))):
        assert equal_config == config and equal_config.train.auto_keys == set(KEYS)
    assert config.train.max_batch_size % config.train.micro_batch_size == 0 < config.train.max_lr
    assert "max_lr: auto\n" in str(config)


def test_values_follow_budget_width_optimizer_and_ranks(monkeypatch):
    assert derive(1e6).micro_batch_size < derive(1e8).micro_batch_size < derive(1e10).micro_batch_size
    assert derive(1e6).max_batch_size < derive(1e8).max_batch_size
    wide = {"model__d_model": 768}
    assert derive(1e7, train__optimizer="AdamW", **wide).max_lr < derive(1e7, **wide).max_lr < derive(1e7).max_lr
    monkeypatch.setenv("WORLD_SIZE", "6")
    assert derive(1e6).micro_batch_size == 6 * 16  # 1,024 tokens for each rank


@given(st.floats(0, 1e13), st.integers(1, 5000), st.sampled_from(KEYS[:2]), st.sampled_from(["linear", "geometric"]))
def test_given_batch_size_is_kept_and_the_other_fits_it(token_budget, size, key, shape):
    train = derive(token_budget, train__batch_size_anneal_shape=shape, **{f"train__{key}": size})
    assert getattr(train, key) == size and train.max_batch_size % train.micro_batch_size == 0


def test_other_ways_to_give_a_batch_size_win(monkeypatch):
    train = derive(1e7, train__batch_schedule=[[0, 48], [1, 480]])
    assert 48 % train.micro_batch_size == 0 and train.max_batch_size == 480
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert derive(1e7, train__per_device_batch_size=5).micro_batch_size == 10
    assert derive(1e7, train__max_batch_size=202).micro_batch_size % 2 == 0


@pytest.mark.parametrize("key", KEYS)
def test_assignment_wins_even_if_it_equals_the_provisional_value(make_tiny_config, key):
    config = make_tiny_config(**AUTO)
    provisional_value = getattr(config.train, key)
    assert rampbert.plan(config)[key] != provisional_value
    setattr(config.train, key, provisional_value)
    assert rampbert.plan(config)[key] == provisional_value


def test_plan_shows_the_values_of_the_run_for_its_data(prepared_directory, capsys):
    overrides = {"data.train_path": prepared_directory, "train.max_steps": 2, "run.compile": False}
    overrides |= {"model.n_layers": 1, "model.d_model": 24, "model.ffn_hidden_size": 8, "train.train_workers": 0}
    report = run_cli_json(capsys, "plan", "bert-base", *[f"--{key}={value}" for key, value in overrides.items()])
    run = rampbert.train(load_config("bert-base", overrides))
    assert [report[key] for key in KEYS] == get_values(run.config.train)
    assert get_values(load_config(run.dir / "config.yaml").train) == get_values(run.config.train)
    assert report["max_batch_size"] < load_config("bert-base").train.max_batch_size / 100  # this corpus is tiny


def test_resume_keeps_the_stored_values(make_tiny_config, monkeypatch):
    uninterrupted = rampbert.train(make_tiny_config(**AUTO))
    train_until(make_tiny_config(run__dir="run", **AUTO), 3)
    monkeypatch.setattr("rampbert.config.derived.INITIAL_STEP_TOKENS", 10**5)
    for changed in ({"train__max_lr": 0.5}, {"train__max_batch_size": 1001}):
        with pytest.raises(UserError, match="holds another run"):
            rampbert.train(make_tiny_config(run__dir="run", **AUTO | changed))
    assert_same_run(rampbert.train(make_tiny_config(run__dir="run", **AUTO)).dir, uninterrupted.dir)


def test_auto_is_rejected_for_other_keys():
    with pytest.raises(UserError, match="train.b1 must be a number"):
        load_config(None, {"train.b1": "auto"})
