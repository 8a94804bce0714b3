"""Skipping non-finite steps, and detecting divergence."""

import re
from pathlib import Path

import pytest
import torch
from helpers import get_metric_values, load_weights, patch_train_step, read_metrics, write_config_file

import rampbert
from rampbert.cli import main


def inject_nan_gradient(train_step):
    return next(train_step.model.parameters()).register_hook(lambda gradient: gradient * torch.nan).remove


@pytest.mark.parametrize("fused", [True, False])
def test_nan_gradient_step_is_skipped_and_counted(make_tiny_config, fused):
    with patch_train_step(inject_nan_gradient, [1, 4]):
        run = rampbert.train(make_tiny_config(train__fused=fused))
    assert get_metric_values(run.metrics, "skipped_steps") == [1, 1, 1, 2, 2, 2, 2, 2]
    assert get_metric_values(run.metrics, "grad_norm")[3] is None
    assert all(weight.isfinite().all() for weight in load_weights(run.dir).values())


def test_divergence_stops_run_and_branch_from_stable_checkpoint_recovers(make_tiny_config, capsys):
    def set_excessive_learning_rate(train_step):
        for group in train_step.optimizer.param_groups:
            group["lr"] = 30.0

    options = {"train__max_steps": 200, "run__save_interval": 5, "run__keep_checkpoints": 1}
    with patch_train_step(set_excessive_learning_rate, range(50, 999)):
        assert main(["train", write_config_file(make_tiny_config(run__dir="run", **options))]) == 3
    (stable_checkpoint,) = re.findall(r"--run.branch_from=([^,]+),", capsys.readouterr().err)
    # The checkpoint of step 50 holds diverged weights, although that step's loss was computed before the update.
    assert stable_checkpoint == "run/checkpoints/step-00000045" and not Path("run/final").exists()
    assert read_metrics("run")[-1]["step"] == 75

    branch = rampbert.train(make_tiny_config(run__branch_from=stable_checkpoint, train__max_lr=1e-3, **options))
    assert get_metric_values(branch.metrics)[-1] < get_metric_values(read_metrics("run"))[44]


def test_excessive_learning_rate_and_persistent_nans_raise_diverged(make_tiny_config):
    with pytest.raises(rampbert.Diverged, match="no stable checkpoint"):
        rampbert.train(make_tiny_config(train__max_lr=100, train__max_steps=40))
    with patch_train_step(inject_nan_gradient, range(3, 99)), pytest.raises(rampbert.Diverged):
        rampbert.train(make_tiny_config())


@pytest.mark.parametrize("seed", range(3))
def test_noisy_loss_at_batch_size_one_is_not_divergence(make_tiny_config, seed):
    options = {"train__micro_batch_size": 1, "train__max_batch_size": 1, "run__divergence_patience": 4}
    run = rampbert.train(make_tiny_config(train__max_steps=300, train__seed=seed, **options))
    assert run.finished and get_metric_values(run.metrics, "skipped_steps")[-1] == 0
