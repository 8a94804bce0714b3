"""Runs that start from existing weights: their defaults, their conflicts, and how they report the result."""

import copy
import json
import pickle
from pathlib import Path

import pytest
import torch
import transformers
from helpers import assert_same_run, get_metric_values, load_weights, train_until, write_config_file

import rampbert
from rampbert.cli import main
from rampbert.config import TrainConfig
from rampbert.data.mixing import to_mixture
from rampbert.model.hf_export import export_model
from rampbert.optim.head_warmup import warm_up_head


@pytest.fixture(scope="module")
def parent(make_tiny_config, tmp_path_factory):
    options = {"train__max_steps": 80, "train__epochs": None, "run__dir": tmp_path_factory.mktemp("parent") / "run"}
    return rampbert.train(make_tiny_config(**options))


@pytest.mark.parametrize("name", ["base", "small", "bert-base", "adapt", None])
def test_built_in_recipe_gives_way_to_that_of_adaptation(name):
    config = rampbert.load_config(name, {"model.init_from": "a/b"})
    train = config.train
    assert (train.optimizer, train.pct_start, train.pct_hold, train.mask_prob) == ("AdamW", 0.1, 0, 0.15)
    assert "max_lr" in train.auto_keys and config.model.to_dict() == {"init_from": "a/b", "dropout": 0.0}
    assert rampbert.load_config(write_config_file(config)) == config


def set_by_override():
    return rampbert.load_config("base", {"model.init_from": "a/b", "train.optimizer": "Muon", "train.max_lr": 1e-3})


def set_in_own_file():
    Path("base.yaml").write_text("extends: base\ntrain: {optimizer: Muon, max_lr: 1e-3}")
    return rampbert.load_config("base.yaml", {"model.init_from": "a/b"})


def set_by_assignment():
    config = rampbert.load_config("base")
    config.train.optimizer, config.train.max_lr = "Muon", 1e-3
    config = pickle.loads(pickle.dumps(copy.deepcopy(config)))
    config.model.init_from = "a/b"
    return rampbert.load_config(config)  # as `train` does


@pytest.mark.parametrize("create_config", [set_by_override, set_in_own_file, set_by_assignment])
def test_values_of_the_user_win_even_if_they_equal_a_default(create_config):
    train = create_config().train
    assert (train.optimizer, train.max_lr, train.pct_hold) == ("Muon", 1e-3, 0) and "max_lr" not in train.auto_keys


def test_learning_rate_is_the_usual_one_at_the_usual_size():
    overrides = {"model.init_from": "a/b", "train.micro_batch_size": 32, "train.max_batch_size": 32}
    assert rampbert.load_config("adapt", overrides).train.max_lr == 5e-5


def test_loss_is_reported_before_and_after_and_the_run_resumes(parent, prepared_directory, capsys):
    overrides = {"model.init_from": parent.dir, "data.train_path": prepared_directory, "train.seq_len": 16}
    overrides |= {"train.max_steps": 20, "run.compile": False, "run.precision": "fp32", "run.max_val_seqs": 32}
    run = rampbert.train(rampbert.load_config("base", overrides | {"run.device": "cpu"}))
    before, after = get_metric_values(run.metrics, "val_loss")
    assert run.metrics[0]["step"] == 0 and before == run.summary()["initial_val_loss"]
    assert before == pytest.approx(parent.summary()["val_loss"])
    assert after < before and f"{before:.4f} before training, and is {after:.4f} after;" in capsys.readouterr().err
    config = rampbert.load_config("base", overrides | {"run.device": "cpu", "run.dir": "resumed"})
    train_until(config, 3)
    assert_same_run(rampbert.train(config).dir, run.dir)


@pytest.mark.parametrize("max_tokens, expected", [(1e5, ", uncompiled"), (1e10, ", compiled")])
def test_only_a_long_adaptation_compiles(parent, make_tiny_config, max_tokens, expected):
    options = {"train__max_steps": None, "train__epochs": None, "train__max_batch_size": 4096, "run__compile": None}
    config = make_tiny_config(model__init_from=parent.dir, train__max_tokens=max_tokens, **options)
    assert expected in rampbert.plan(config)["hardware"]


def test_resolved_config_keeps_its_values(parent, make_tiny_config):
    run = rampbert.train(make_tiny_config(model__init_from=parent.dir, train__epochs=1, train__eps=1e-8))
    assert rampbert.load_config(run.config) == run.config
    stored = run.config.to_dict()
    del stored["train"]["batch_size_anneal_shape"]  # as in format 1
    assert rampbert.load_config(None, stored).train.batch_size_anneal_shape == "linear"


def test_worse_result_is_a_failure(parent, make_tiny_config, capsys):
    config = make_tiny_config(model__init_from=parent.dir, train__max_lr=0.3, train__max_steps=2, run__dir="run")
    assert main(["train", write_config_file(config)]) == 3
    messages = capsys.readouterr().err
    assert "is WORSE than" in messages and "the model is in" not in messages and Path("run/final").is_dir()


@pytest.mark.parametrize("key, value", [("n_layers", 12), ("d_model", 64), ("arch", "classic")])
def test_key_that_conflicts_with_the_weights_is_an_error(parent, prepared_directory, key, value):
    overrides = {"model.init_from": parent.dir, "data.train_path": prepared_directory, f"model.{key}": value}
    with pytest.raises(rampbert.UserError, match=rf"conflict with model.{key}={value} \(it has "):
        rampbert.plan(rampbert.load_config("base", overrides))


@pytest.mark.parametrize("key", ["model__init_from", "run__branch_from"])
def test_context_may_change(parent, make_tiny_config, key):
    options = {key: parent.dir, "model__rope_theta": 5e5, "model__local_rope_theta": 50, "model__local_window": 8}
    options |= {"train__seq_len": 32, "train__max_steps": 90 if "branch" in key else 4, "train__epochs": None}
    train_until(make_tiny_config(run__dir="run", **options), 2 if "init" in key else 88)
    with pytest.raises(rampbert.UserError, match="model.rope_theta was 500000.0"):
        rampbert.train(make_tiny_config(run__dir="run", **options | {"model__rope_theta": 100}))
    run = rampbert.train("run/config.yaml")
    exported = transformers.AutoModelForMaskedLM.from_pretrained("run/final")
    assert [rope["rope_theta"] for rope in exported.config.rope_parameters.values()] == [5e5, 50]
    assert (exported.config.local_attention, exported.config.layer_types[1]) == (8, "sliding_attention")
    input_ids = torch.randint(5, 100, (2, 32))
    torch.testing.assert_close(run.model(input_ids), exported(input_ids).logits, atol=1e-4, rtol=0)


def test_branch_does_not_change_the_context_by_default(make_tiny_config):
    parent = rampbert.train(make_tiny_config(model__rope_theta=50))
    with pytest.raises(rampbert.UserError, match="model.rope_theta cannot change from 50"):
        rampbert.train(make_tiny_config(run__branch_from=parent.dir, train__max_steps=16))


def test_branch_keeps_the_settings_of_a_published_ancestor(make_tiny_config, tokenizer):
    sizes = {"n_layers": 2, "d_model": 32, "n_heads": 2, "ffn_hidden_size": 48, "vocab_size": 192}
    export_model(rampbert.BERT(rampbert.BERTConfig(**sizes, norm_eps=1e-3)), tokenizer, "published")
    parent = rampbert.train(make_tiny_config(model__init_from="published"))
    branch = rampbert.train(make_tiny_config(run__branch_from=parent.dir, train__max_steps=16))
    assert (branch.model.config.eps, branch.model.config.vocab_size) == (1e-3, 192)


def test_extension_of_a_finished_run_warms_up_again(make_tiny_config):
    options = {"train__max_batch_size": 4, "train__pct_hold": 0.8, "train__max_lr": 1e-3, "train__epochs": None}
    options |= {"run__branch_from": rampbert.train(make_tiny_config(**options | {"train__max_steps": 20})).dir}
    config = make_tiny_config(**options | {"train__max_steps": 60})
    run = rampbert.train(config)
    rates = get_metric_values(run.metrics, "lr")
    assert rates[:6] == pytest.approx([0.25e-3, 0.5e-3, 0.75e-3, 1e-3, 1e-3, 1e-3], rel=1e-4)  # a tenth of 40 steps
    config.run.dir = "resumed"
    first_weights = train_until(config, 21).model.state_dict()
    parent_weights = load_weights(options["run__branch_from"])
    assert max((first_weights[name] - weight).abs().max() for name, weight in parent_weights.items()) < 0.75e-3
    assert_same_run(rampbert.train(config).dir, run.dir)
    assert json.loads(Path("resumed/run.json").read_text())["finished"]


def test_summary_after_an_early_stop_has_the_best_loss(make_tiny_config):
    options = {"train__max_lr": 0.3, "train__early_stop_patience": 2, "run__val_interval": 1, "train__max_steps": 30}
    run = rampbert.train(make_tiny_config(**options))
    losses = get_metric_values(run.metrics, "val_loss")
    assert run.summary()["val_loss"] == min(losses) < losses[-1]


def test_head_warmup_trains_only_the_head(parent, prepared_directory, tokenizer):
    model = rampbert.load_model(parent.dir)
    torch.manual_seed(1)  # not the parent's initial head
    model.head = rampbert.BERT(model.config).head
    before = copy.deepcopy(model)
    mix = to_mixture(prepared_directory)
    warm_up_head(model, mix, tokenizer, parent.config.train)
    changed = {name for name, weight in model.state_dict().items() if not weight.equal(before.state_dict()[name])}
    assert changed == {"head.bias", "head.dense.weight", "head.norm.weight"}
    assert all(parameter.grad is None for parameter in model.parameters())
    batch = next(iter(rampbert.get_dataloader(prepared_directory, tokenizer, TrainConfig(seq_len=16), seed=9)))
    assert model(**batch) < before(**batch) - 1
