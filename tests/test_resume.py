import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from helpers import (
    CHILD_ENV,
    assert_same_run,
    call_after_step,
    get_metric_values,
    load_weights,
    read_metrics,
    run_cli_expecting_error,
    run_cli_json,
    train_until,
    write_config_file,
)
from safetensors.torch import load_file

import rampbert
from rampbert import UserError
from rampbert.checkpoint import manager
from rampbert.cli import main


def list_checkpoint_steps(run_directory):
    return sorted(int(path.name[5:]) for path in Path(run_directory).glob("checkpoints/step-*"))


VARIANTS = {
    "fused": {},
    "unfused": {"train__fused": False, "model__arch": "classic"},
    "fp16": {"run__precision": "fp16", "train__negatives": 20},
    "eight_bit": {"train__eight_bit": True, "model__d_model": 64},
    "compiled": {"run__compile": True, "run__precision": "bf16", "model__n_layers": 1},
    "muon": {"train__optimizer": "Muon", "train__final_mask_prob": 0.4, "train__batch_schedule": [[0, 12], [1, 4]]},
    "quantized": {"train__quantization": "int4", "train__quantization_frac": 0.5, "train__optimizer": "Muon"},
    "second epoch": {"train__max_train_seqs": 28, "train__epochs": 9, "train__train_workers": 2},
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_resumed_run_matches_uninterrupted_run(make_tiny_config, variant, monkeypatch):
    if variant == "eight_bit":
        pytest.importorskip("bitsandbytes")
    monkeypatch.setattr("rampbert.optim.loss_scaler.LOSS_SCALE_GROWTH_INTERVAL", 2)
    options = {"model__dropout": 0.1, "run__val_interval": 3} | VARIANTS[variant]
    uninterrupted = rampbert.train(make_tiny_config(**options))
    for step in (2, 4, 6):  # the first epoch, of 28 sequences, ends with step 4
        train_until(make_tiny_config(run__dir="run", **options), step)
    assert_same_run(rampbert.train(make_tiny_config(run__dir="run", **options)).dir, uninterrupted.dir)
    states = [
        load_file(Path(run) / "checkpoints/step-00000008/trainer.safetensors") for run in ("run", uninterrupted.dir)
    ]
    torch.testing.assert_close(*states, atol=0, rtol=0)
    if variant == "eight_bit":
        assert states[0]["optimizer/embeddings.tokens.weight/state1"].dtype == torch.float32
        assert states[0]["optimizer/head.dense.weight/state1"].dtype == torch.uint8


REPEATED_SIGKILL_SCRIPT = """
import os, random, signal, sys, threading, time
import torch, rampbert.training.trainer
from transformers import ModernBertForMaskedLM
from rampbert.cli import main
from rampbert.checkpoint import manager
from rampbert.metrics.logger import MetricsLogger

def wrap_with_sigkill(function, kill_at_call, delay_seconds):
    call_indices = iter(range(10**9))
    def wrapped(*args):
        if next(call_indices) == kill_at_call:
            threading.Timer(delay_seconds, os.kill, [os.getpid(), signal.SIGKILL]).start()
        return function(*args)
    return wrapped

torch.compiler.reset()  # imports TorchDynamo once, for all child processes
rng = random.Random(0)
for attempt in range(20):
    kill_at_call, delay_seconds = rng.randrange(6), rng.random() / 200
    if (child := os.fork()) == 0:  # avoids 20 imports of torch; safe because no torch operator has run yet
        if attempt % 2:
            manager.save_file = wrap_with_sigkill(manager.save_file, kill_at_call % 2, delay_seconds / 5)
        else:
            MetricsLogger.advance = wrap_with_sigkill(MetricsLogger.advance, kill_at_call, delay_seconds)
        os._exit(main(sys.argv[1:]))
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
"""


def test_run_is_bitwise_identical_after_repeated_sigkill(make_tiny_config):
    options = {"model__dropout": 0.1, "train__max_steps": 150, "run__save_interval": 3, "run__val_interval": 10}
    config = make_tiny_config(run__dir="run", **options)
    subprocess.run(
        [sys.executable, "-c", REPEATED_SIGKILL_SCRIPT, "train", write_config_file(config)], env=CHILD_ENV, check=True
    )
    assert list_checkpoint_steps("run")[-1] > 9
    assert_same_run(rampbert.train(config).dir, rampbert.train(make_tiny_config(**options)).dir)
    assert not list(Path("run").rglob("*.draft"))


@pytest.mark.parametrize(
    "signal_number, use_wandb", [(signal.SIGTERM, True), (signal.SIGUSR1, False), (signal.SIGINT, False)]
)
def test_signal_to_process_group_saves_checkpoint_and_exits(make_tiny_config, signal_number, use_wandb):
    config = make_tiny_config(run__dir="run", train__max_steps=10**6, train__epochs=None, train__train_workers=1)
    config.run.use_wandb = use_wandb and find_spec("wandb") is not None
    command = [sys.executable, "-m", "rampbert", "train", write_config_file(config)]
    with subprocess.Popen(command, env=CHILD_ENV, start_new_session=True) as process:
        metrics_path = Path("run/metrics.jsonl")
        while process.poll() is None and not (metrics_path.exists() and metrics_path.stat().st_size):
            time.sleep(0.05)
        os.killpg(process.pid, signal_number)
        assert process.wait(60) == 128 + signal_number
    assert list_checkpoint_steps("run") == [read_metrics("run")[-1]["step"]]


def test_resume_rejects_immutable_changes_and_accepts_mutable_ones(make_tiny_config, prepared_directory):
    train_until(make_tiny_config(run__dir="run"), 3)
    for overrides, message in [
        ({"train__max_lr": 0.1}, "train.max_lr was 0.003 and is now 0.1"),
        ({"model__n_layers": 1}, "model.n_layers"),
    ]:
        with pytest.raises(UserError, match=message):
            rampbert.train(make_tiny_config(run__dir="run", **overrides))

    shard = Path(shutil.copytree(prepared_directory, "moved")) / "train/00000.bin"
    content = shard.read_bytes()
    shard.write_bytes(content[:5000] + bytes([content[5000] ^ 1]) + content[5001:])
    with pytest.raises(UserError, match="the content of data.train_path"):
        rampbert.train(make_tiny_config(run__dir="run", data__train_path="moved"))

    shard.write_bytes(content)
    mutable_overrides = {
        "train__train_workers": 1,
        "train__in_memory": True,
        "run__save_interval": 2,
        "run__parallel": "fsdp",
    }
    run = rampbert.train(make_tiny_config(run__dir="run", data__train_path="moved", **mutable_overrides))
    assert_same_run(run.dir, rampbert.train(make_tiny_config()).dir)


def test_rerunning_finished_run_modifies_no_files(make_tiny_config):
    first_run = rampbert.train(make_tiny_config(run__dir="run"))
    shutil.rmtree("run/checkpoints")
    mtimes = {path: path.stat().st_mtime_ns for path in Path("run").rglob("*.*") if path.name != ".lock"}
    second_run = rampbert.train(make_tiny_config(run__dir="run"))
    assert mtimes == {path: path.stat().st_mtime_ns for path in mtimes}
    torch.testing.assert_close(second_run.model.state_dict(), first_run.model.state_dict(), atol=0, rtol=0)


def test_concurrent_run_in_same_directory_is_rejected(make_tiny_config, capsys):
    config_path, messages = write_config_file(make_tiny_config(run__dir="run")), []
    with call_after_step(2, lambda _: messages.append(run_cli_expecting_error(capsys, "train", config_path))):
        assert rampbert.train(config_path).finished
    assert messages == ["error: another live run is using run"]


def test_rotation_keeps_latest_and_best_checkpoints(make_tiny_config, monkeypatch):
    losses = iter([3, 1, 2, 2, 2, 2, 2, 2, 2])
    monkeypatch.setattr(
        "rampbert.training.trainer.compute_eval_metrics", lambda *args: {f"{args[-1]}_loss": next(losses)}
    )
    run = rampbert.train(make_tiny_config(run__save_interval=1, run__val_interval=1, run__keep_checkpoints=3))
    assert list_checkpoint_steps(run.dir) == [2, 6, 7, 8]


def test_save_minutes_triggers_checkpoints(make_tiny_config):
    assert list_checkpoint_steps(rampbert.train(make_tiny_config(run__save_minutes=1e-9)).dir) == [6, 7, 8]
    assert list_checkpoint_steps(rampbert.train(make_tiny_config()).dir) == [8]


@pytest.mark.parametrize("name", ["model.safetensors", "trainer.safetensors", "state.json"])
def test_truncated_checkpoint_falls_back_to_previous_checkpoint(make_tiny_config, capsys, name):
    config = make_tiny_config(run__dir="run", run__save_interval=2)
    train_until(config, 4)
    os.truncate(f"run/checkpoints/step-00000004/{name}", 100)
    rampbert.train(config)
    stderr = capsys.readouterr().err
    assert "damaged" in stderr and "resuming from run/checkpoints/step-00000002" in stderr
    assert_same_run("run", rampbert.train(make_tiny_config()).dir)


def test_full_disk_stops_run_and_keeps_existing_checkpoints(make_tiny_config, monkeypatch, capsys):
    def fail_with_enospc(tensors, path):
        Path(path).write_bytes(b"partial")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    config_path = write_config_file(make_tiny_config(run__dir="run", run__save_interval=2, run__keep_checkpoints=1))
    train_until(config_path, 2)
    with monkeypatch.context() as patch:
        patch.setattr(manager, "save_file", fail_with_enospc)
        assert "No space left" in run_cli_expecting_error(capsys, "train", config_path)
    assert os.listdir("run/checkpoints") == ["step-00000002"]
    assert_same_run(rampbert.train(config_path).dir, rampbert.train(make_tiny_config()).dir)


def test_newer_format_version_is_rejected_and_not_deleted(make_tiny_config):
    train_until(make_tiny_config(run__dir="run"), 2)
    path = Path("run/checkpoints/step-00000002/state.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 99}))
    with pytest.raises(UserError, match="format version 99"):
        rampbert.train(make_tiny_config(run__dir="run"))
    assert path.exists()


def test_branch_restores_weights_optimizer_state_and_data_position(make_tiny_config):
    parent = rampbert.train(make_tiny_config(run__save_interval=4, model__dropout=0.1))
    checkpoint = parent.dir / "checkpoints/step-00000004"
    branch = rampbert.train(make_tiny_config(run__branch_from=checkpoint, model__dropout=0.1))
    torch.testing.assert_close(load_weights(branch.dir), load_weights(parent.dir), atol=0, rtol=0)

    low_lr_branch = rampbert.train(
        make_tiny_config(run__branch_from=checkpoint, model__dropout=0.1, train__max_lr=1e-4)
    )
    first_record = low_lr_branch.metrics[0]
    assert first_record["step"] == 5 and first_record["loss"] == get_metric_values(parent.metrics)[4]
    assert first_record["lr"] == pytest.approx(get_metric_values(parent.metrics, "lr")[4] / 30)
    for overrides, message in [
        ({"model__n_layers": 1}, "n_layers"),
        ({"model__n_heads": 4}, "n_heads"),
        ({"train__max_steps": 2}, "all of this budget"),
    ]:
        with pytest.raises(UserError, match=message):
            rampbert.train(make_tiny_config(run__branch_from=checkpoint, **overrides))


def test_eval_fill_and_export_accept_checkpoint_directory(make_tiny_config, prepared_directory, capsys):
    run = train_until(make_tiny_config(run__dir="run", run__val_interval=3), 3)
    for model in ("run", "run/checkpoints/step-00000003"):
        metrics = run_cli_json(capsys, "eval", model, "--data", prepared_directory, "--device=cpu")
        assert metrics["val_loss"] == pytest.approx(run.metrics[-1]["val_loss"], abs=1e-5)
        assert run_cli_json(capsys, "fill", model, "the [MASK]")["guesses"]
    assert main(["export", "run/checkpoints/step-00000003", "--out", "out"]) == 0
    torch.testing.assert_close(load_weights("out"), run.model.state_dict(), atol=0, rtol=0)
