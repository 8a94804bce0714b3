"""Early stopping, the test split, determinism, and the memory and batch size options."""

import pytest
import torch
from helpers import call_after_step, get_metric_values, load_weights, patch_train_step, run_cli_json

import rampbert
from rampbert import UserError


def test_early_stopping_exports_best_checkpoint(make_tiny_config, monkeypatch):
    losses = iter([3, 2, 2.5, 2.1, 9])
    monkeypatch.setattr(
        "rampbert.training.trainer.compute_eval_metrics", lambda *args: {f"{args[-1]}_loss": next(losses)}
    )
    run = rampbert.train(make_tiny_config(run__val_interval=1, train__early_stop_patience=2))
    assert len(get_metric_values(run.metrics)) == 4
    torch.testing.assert_close(
        load_weights(run.dir), load_weights(run.dir / "checkpoints/step-00000002"), atol=0, rtol=0
    )


def test_test_split_is_evaluated_after_training(make_tiny_config, prepared_directory, capsys):
    run = rampbert.train(make_tiny_config())
    metrics = run_cli_json(capsys, "eval", run.dir, "--data", prepared_directory, "--part=test", "--device=cpu")
    assert get_metric_values(run.metrics, "test_loss") == [pytest.approx(metrics["test_loss"], abs=1e-5)]


def test_deterministic_mode_is_restored_after_run(make_tiny_config):
    observed = []
    with call_after_step(1, lambda _: observed.append(torch.are_deterministic_algorithms_enabled())):
        rampbert.train(make_tiny_config(run__deterministic=True))
    assert observed == [True] and not torch.are_deterministic_algorithms_enabled()


def test_recompute_runs_each_layer_twice_with_identical_losses(make_tiny_config, monkeypatch):
    calls, forward = [], rampbert.model.encoder.Attention.forward
    monkeypatch.setattr(
        "rampbert.model.encoder.Attention.forward",
        lambda self, *args: calls.append(self.training) or forward(self, *args),
    )
    reference = rampbert.train(make_tiny_config(model__dropout=0.2))
    reference_call_count = sum(calls)
    recomputed = rampbert.train(make_tiny_config(model__dropout=0.2, run__recompute=True))
    assert get_metric_values(recomputed.metrics) == get_metric_values(reference.metrics)
    assert sum(calls) == 3 * reference_call_count


def test_out_of_memory_error_names_config_keys(make_tiny_config):
    failing_allocation = patch_train_step(lambda _: torch.empty(2**60, dtype=torch.uint8), [2])
    with failing_allocation, pytest.raises(UserError, match="run.max_rows_per_pass.*run.recompute"):
        rampbert.train(make_tiny_config())


def test_per_device_batch_size_must_match_micro_batch_size(make_tiny_config):
    with pytest.raises(UserError, match=r"per_device_batch_size \(2\) on 1 rank.*micro_batch_size \(4\)"):
        rampbert.train(make_tiny_config(train__per_device_batch_size=2))
    with pytest.raises(UserError, match="must be a multiple"):
        rampbert.train(make_tiny_config(train__per_device_batch_size=3, train__micro_batch_size=None))
    run = rampbert.train(make_tiny_config(train__per_device_batch_size=2, train__micro_batch_size=None))
    assert run.metrics[0]["batch_size"] == 2
