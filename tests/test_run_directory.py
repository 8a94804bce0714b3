"""Starting a run never deletes or overwrites the contents of its directory; also start-up checks."""

import json
import os
import shutil
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from helpers import (
    assert_same_run,
    get_metric_values,
    read_metrics,
    run_cli_expecting_error,
    run_cli_json,
    train_until,
    write_config_file,
)

import rampbert
from rampbert import UserError
from rampbert.cli import main
from rampbert.training.runtime import Runtime
from rampbert.training.startup import resolution
from rampbert.training.startup.backends import select_backends
from rampbert.utils.device import resolve_device


def snapshot_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def test_directory_is_locked_during_preprocessing(make_tiny_config, monkeypatch, capsys):
    config_path = write_config_file(make_tiny_config(run__dir="run"))
    messages, open_corpus = [], resolution.open_corpus
    monkeypatch.setattr(
        resolution,
        "open_corpus",
        lambda *args: messages.append(run_cli_expecting_error(capsys, "train", config_path)) or open_corpus(*args),
    )
    assert rampbert.train(config_path).finished and messages == ["error: another live run is using run"]


def test_edited_checkpoint_readme_does_not_prevent_resume(make_tiny_config):
    train_until(make_tiny_config(run__dir="run"), 3)
    Path("run/checkpoints/step-00000003/README.md").write_text("my notes")
    steps = []
    rampbert.train(make_tiny_config(run__dir="run"), callbacks=[lambda run, record: steps.append(record["step"])])
    assert steps[0] == 4


def test_corrupt_only_checkpoint_raises_and_modifies_no_files(make_tiny_config):
    train_until(make_tiny_config(run__dir="run"), 3)
    os.truncate("run/checkpoints/step-00000003/trainer.safetensors", 100)
    before = snapshot_files("run")
    with pytest.raises(UserError, match="no valid checkpoint"):
        rampbert.train(make_tiny_config(run__dir="run"))
    assert snapshot_files("run") == before


def test_moved_final_is_exported_again_without_retraining(make_tiny_config):
    metrics = rampbert.train(make_tiny_config(run__dir="run")).metrics
    Path("run/final").rename("moved")
    assert rampbert.train(make_tiny_config(run__dir="run")).metrics == metrics
    assert Path("moved/model.safetensors").read_bytes() == Path("run/final/model.safetensors").read_bytes()
    for name in ("final", "checkpoints"):
        shutil.rmtree(f"run/{name}")
    with pytest.raises(UserError, match="checkpoints and final/ are missing"):
        rampbert.train(make_tiny_config(run__dir="run"))
    assert read_metrics("run") == metrics


def test_metrics_of_attempt_without_checkpoint_are_kept(make_tiny_config):
    with pytest.raises(ZeroDivisionError):
        rampbert.train(make_tiny_config(run__dir="run"), callbacks=[lambda run, record: 1 / (record["step"] - 3)])
    first_attempt = Path("run/metrics.jsonl").read_bytes()
    assert_same_run(rampbert.train(make_tiny_config(run__dir="run")).dir, rampbert.train(make_tiny_config()).dir)
    assert Path("run/metrics-old-1.jsonl").read_bytes() == first_attempt


def test_export_into_final_does_not_mark_run_finished(make_tiny_config):
    train_until(make_tiny_config(run__dir="run"), 3)
    assert main(["export", "run", "--out=run/final"]) == 0
    assert_same_run(rampbert.train(make_tiny_config(run__dir="run")).dir, rampbert.train(make_tiny_config()).dir)
    assert Path("run/final-old-1/model.safetensors").is_file()


def test_saved_config_resumes_its_directory_after_move(make_tiny_config):
    train_until(make_tiny_config(), 3).dir.rename("moved")
    assert rampbert.train("moved/config.yaml").dir == Path("moved")
    assert_same_run("moved", rampbert.train(make_tiny_config()).dir)


@pytest.mark.parametrize("run_directory, sources", [("in/run", "in"), ("in", "in"), ("in/run", "in/**")])
def test_run_directory_may_be_inside_data_sources(make_tiny_config, text_file, run_directory, sources):
    Path("in").mkdir()
    shutil.copy(text_file, "in")
    config = make_tiny_config(run__dir=run_directory, data__sources=sources, data__vocab_size=300)
    train_until(config, 3)
    assert rampbert.train(config).finished and len(list(Path("cache/prepared").glob("*/manifest.json"))) == 1


def test_symlinked_checkpoint_is_evaluated_resumed_and_rotated(make_tiny_config, capsys):
    config = make_tiny_config(run__dir="run", run__save_interval=1, run__keep_checkpoints=1)
    train_until(config, 3)
    checkpoint = Path("run/checkpoints/step-00000003")
    checkpoint.symlink_to(checkpoint.rename("link_target").absolute())
    assert (
        run_cli_json(capsys, "eval", checkpoint)["seq_len"]
        == run_cli_json(capsys, "eval", "link_target")["seq_len"]
        == 16
    )
    assert_same_run(rampbert.train(config).dir, rampbert.train(make_tiny_config()).dir)
    assert not checkpoint.is_symlink() and Path("link_target/state.json").is_file()


@pytest.mark.parametrize("seq_len", [8, 64])
def test_branch_with_different_seq_len_keeps_parent_token_count(make_tiny_config, seq_len):
    parent = rampbert.train(make_tiny_config())
    options = {"train__seq_len": seq_len, "train__max_steps": None, "train__max_tokens": 5000}
    first_record = rampbert.train(make_tiny_config(run__branch_from=parent.dir, **options)).metrics[0]
    assert (
        first_record["tokens"] - first_record["batch_size"] * seq_len == get_metric_values(parent.metrics, "tokens")[-1]
    )


def test_closed_stderr_does_not_stop_the_run(make_tiny_config, monkeypatch):
    monkeypatch.setattr(sys, "stderr", Mock(**{"write.side_effect": BrokenPipeError, "isatty.return_value": False}))
    assert rampbert.train(make_tiny_config()).finished


def test_control_characters_in_a_run_name_are_escaped(make_tiny_config, capsys):
    rampbert.train(make_tiny_config(run__dir="a\x1b[2J\nb"))
    output = capsys.readouterr().err
    assert "\x1b" not in output and r"the model is in a\x1b[2J\nb/final" in output


def test_model_larger_than_memory_is_rejected(make_tiny_config):
    with pytest.raises(UserError, match="the weights need .* GB"):
        rampbert.train(make_tiny_config(model__n_layers=1000, model__d_model=65_536))


def test_stored_kernel_choice_is_reused_only_on_the_same_gpu_model(make_tiny_config, monkeypatch):
    record = json.loads((rampbert.train(make_tiny_config()).dir / "run.json").read_text())
    record |= {"gpu": "NVIDIA H100", "kernels": {"attention": "triton"}}
    for gpu_name, expected in [("NVIDIA H100", "triton"), ("NVIDIA T4", "torch"), (None, "torch")]:
        monkeypatch.setattr(Runtime, "gpu_name", gpu_name)
        kernels = select_backends(make_tiny_config(), Runtime(torch.device("cpu")), rampbert.BERTConfig(), 4, record)
        assert kernels["attention"] == expected


def test_gpu_unsupported_by_torch_build_is_named_in_error(monkeypatch):
    values = {"is_available": True, "device_count": 1, "get_device_capability": (6, 1), "get_device_name": "GTX 1080"}
    for name, value in (values | {"get_arch_list": ["sm_80"]}).items():
        monkeypatch.setattr(torch.cuda, name, Mock(return_value=value))
    monkeypatch.setattr(torch, "ones", Mock(side_effect=RuntimeError("no kernel image is available")))
    with pytest.raises(UserError, match=r"cannot run on GTX 1080 \(sm_61\).*built for sm_80"):
        resolve_device("cuda:0")


@pytest.mark.parametrize("hip_version", [None, "7.0"])
def test_is_hopper_is_false_on_rocm(monkeypatch, hip_version):
    custom_op = pytest.importorskip("rampbert.kernels.triton_attention.custom_op")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 4))
    monkeypatch.setattr(torch.version, "hip", hip_version)
    assert custom_op.is_hopper(torch.device("cuda")) == (hip_version is None)
