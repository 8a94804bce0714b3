"""Redefining a name in model.py, data.py or utils.py changes the next `python train.py`."""

import json
import runpy
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import (
    ROOT,
    assert_same_run,
    call_after_step,
    get_metric_values,
    read_metrics,
    write_config_file,
    write_shard,
)

import rampbert
from rampbert.utils.provenance import VERSION


@pytest.fixture
def run_train_script(make_tiny_config, monkeypatch, tmp_path):
    """Run a copy of train.py, after appending source code to the files beside it. Returns the exit status."""

    def run(run_directory, additions=None, **options):
        for name in ("train", "model", "data", "utils"):
            Path(f"{name}.py").write_text((ROOT / f"{name}.py").read_text() + (additions or {}).get(name, ""))
            monkeypatch.delitem(sys.modules, name, raising=False)
        shutil.rmtree("__pycache__", ignore_errors=True)
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.setattr(
            sys, "argv", ["train.py", write_config_file(make_tiny_config(run__dir=run_directory, **options))]
        )
        with pytest.raises(SystemExit) as exit_info:
            runpy.run_path("train.py", run_name="__main__")
        for name in ("model", "data", "utils"):
            sys.modules.pop(name, None)
        return exit_info.value.code

    return run


@pytest.mark.parametrize("in_memory", [False, True])
def test_unedited_files_train_the_packages_model(run_train_script, make_tiny_config, in_memory):
    assert run_train_script("run", train__in_memory=in_memory) == 0
    assert_same_run("run", rampbert.train(make_tiny_config()).dir)


def test_further_losses_of_the_model_are_logged(run_train_script):
    model = """
class BERT(BERT):
    def forward(self, *args, **batch):
        output = super().forward(*args, **batch)
        return {"loss": output + 2, "mlm_loss": output} if "labels" in batch else output
"""
    assert run_train_script("plain") == run_train_script("run", {"model": model}) == 0
    expected = get_metric_values(read_metrics("plain"))
    assert get_metric_values(read_metrics("run"), "mlm_loss") == expected
    assert get_metric_values(read_metrics("run")) == pytest.approx([loss + 2 for loss in expected])
    assert run_train_script("reserved", {"model": model.replace("mlm_loss", "lr")}) == 2


@pytest.mark.parametrize(
    "method",
    [
        "def __getitem__(self, index): return super().__getitem__(index) * 0 + 9",
        "def read_sequences(self, indices): return super().read_sequences(indices) * 0 + 9",
    ],
)
def test_dataset_class_gives_the_training_sequences(run_train_script, make_tiny_config, prepared_directory, method):
    assert (
        run_train_script("run", {"data": f"class BERTDataset(BERTDataset):\n    {method}"}, train__frame_rows=False)
        == 0
    )
    options = {"data__train_path": write_shard("a.bin", [9] * 4000), "data__tokenizer": prepared_directory}
    expected = rampbert.train(make_tiny_config(train__frame_rows=False, **options)).metrics["loss"]
    assert get_metric_values(read_metrics("run")) == expected


def test_schedule_and_loader_functions_are_used(run_train_script):
    utils = """
def get_batch_size_schedule(train_config, train_files):
    return [8, 4, 40, 4]

def get_dataloader(*args, **options):
    for batch in rampbert.get_dataloader(*args, **options):
        yield batch | {"labels": batch["labels"] * 0 - 100}
"""
    assert run_train_script("run", {"utils": utils}, train__max_steps=1) == 0
    assert get_metric_values(read_metrics("run"), "batch_size") == [8, 4, 40, 4]
    assert get_metric_values(read_metrics("run")) == [0, 0, 0, 0]
    assert run_train_script("invalid", {"utils": utils.replace("40", "41")}) == 2


def test_torch_optimizer_and_scheduler_train_and_resume(run_train_script):
    utils = """
import torch

def get_optimizer_and_scheduler(model, train_config):
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
"""
    with call_after_step(3, lambda _: signal.raise_signal(signal.SIGINT)):
        assert run_train_script("run", {"utils": utils}) == 130
    assert run_train_script("run", {"utils": utils}) == run_train_script("uninterrupted", {"utils": utils}) == 0
    assert_same_run("run", "uninterrupted")
    expected = [0.1 * 0.9 ** (sequences // 4 - 1) for sequences in get_metric_values(read_metrics("run"), "sequences")]
    assert get_metric_values(read_metrics("run"), "lr") == pytest.approx(expected)


RMS_NORM_MODEL = """
import torch

class Block(Block):
    def __init__(self, config, layer):
        super().__init__(config, layer)
        self.ffn_norm = torch.nn.RMSNorm(config.d_model, config.eps)

BERT.block_class = Block
"""
SGD_UTILS = """
import torch

def get_optimizer_and_scheduler(model, train_config):
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    return optimizer, torch.optim.lr_scheduler.ConstantLR(optimizer)
"""


@pytest.mark.parametrize(
    "additions, message",
    [
        ({"model": RMS_NORM_MODEL}, "was rampbert-custom and is now modernbert"),
        ({"utils": SGD_UTILS}, "was SGD and is now AdamW"),
    ],
)
def test_resume_without_the_edit_is_rejected(run_train_script, capsys, additions, message):
    with call_after_step(3, lambda _: signal.raise_signal(signal.SIGINT)):
        assert run_train_script("run", additions) == 130
    assert run_train_script("run") == 2 and message in capsys.readouterr().err
    assert run_train_script("run", additions) == 0
    if "model" in additions:
        with pytest.raises(rampbert.UserError, match="trained with a modified BERT"):
            rampbert.load_model("run", model=type("BERT", (rampbert.BERT,), {}))
    else:
        assert "own code replaced the optimizer" in Path("run/final/README.md").read_text()


def test_trainer_resolves_a_copy_of_the_config_once_and_records_its_provenance(make_tiny_config):
    config = make_tiny_config(run__precision="auto", train__negatives=20)
    trainer = rampbert.Trainer(config)
    resolved = str(trainer.config)
    run = trainer.train()
    assert config == make_tiny_config(run__precision="auto", train__negatives=20)
    assert resolved == str(run.config) == (run.dir / "config.yaml").read_text() and "precision: auto" not in resolved
    record = json.loads((run.dir / "run.json").read_text())
    assert (record["version"], record["command_line"]) == (VERSION, sys.orig_argv)
    if (ROOT / ".git").exists():
        assert (
            record["git_commit"][:40]
            == subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=ROOT, text=True).strip()
        )


def test_commands_are_functions_of_the_package(make_tiny_config, text_file):
    report = rampbert.prepare(text_file, "prepared", vocab_size=300)
    assert rampbert.inspect("prepared")["tokens"] == report["tokens"] > 0
    run = rampbert.train(make_tiny_config(data__train_path="prepared"))
    assert rampbert.evaluate(run.dir, device="cpu")["val_loss"] == pytest.approx(run.metrics["val_loss"][-1], abs=1e-5)
    rampbert.export(run.dir, "exported")
    assert rampbert.fill("exported", "the [MASK]") == rampbert.fill(run.dir, "the [MASK]")
