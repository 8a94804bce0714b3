"""`eval`, `fill`, `export` and `finetune` with the user's model class."""

import json
import runpy
import sys
from pathlib import Path

import pytest
from helpers import generate_sentences, get_metric_values, run_cli_expecting_error, run_cli_json

import rampbert
from rampbert.cli import main

MODULE_SOURCE = """
import rampbert

class ScaledBERT(rampbert.BERT):
    call_count = 0

    def encode(self, *args, **kwargs):
        ScaledBERT.call_count += self.training
        return 3 * super().encode(*args, **kwargs) + 1
"""
CLASS_FLAG = "--model-class=scaled:ScaledBERT"


@pytest.fixture(scope="module")
def custom_run(make_tiny_config, tmp_path_factory):
    directory = tmp_path_factory.mktemp("custom")
    (directory / "scaled.py").write_text(MODULE_SOURCE)
    model_class = runpy.run_path(directory / "scaled.py")["ScaledBERT"]
    return rampbert.train(make_tiny_config(run__dir=directory / "run"), model=model_class)


@pytest.fixture(autouse=True)
def write_model_module(isolate_test, monkeypatch):
    Path("scaled.py").write_text(MODULE_SOURCE)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("scaled", None)


def test_eval_fill_and_export_use_the_class(custom_run, capsys):
    expected_loss = pytest.approx(get_metric_values(custom_run.metrics, "val_loss")[-1])
    assert "--model-class MODULE:ScaledBERT" in run_cli_expecting_error(capsys, "eval", custom_run.dir)
    assert "scaled" not in sys.modules
    assert run_cli_json(capsys, "eval", custom_run.dir, CLASS_FLAG)["val_loss"] == expected_loss
    assert rampbert.evaluate(custom_run.dir, model=type(custom_run.model))["val_loss"] == expected_loss
    assert main(["export", str(custom_run.dir), "--out=out", CLASS_FLAG]) == 0
    guesses = [run_cli_json(capsys, "fill", source, "a [MASK]", CLASS_FLAG) for source in (custom_run.dir, "out")]
    assert guesses[0] == guesses[1]
    argv = "export", custom_run.dir, "--out=int8", "--quantize=int8", CLASS_FLAG
    assert "not a custom one" in run_cli_expecting_error(capsys, *argv)


def test_finetune_trains_the_class(custom_run, capsys):
    records = [json.dumps({"text": text, "label": text.split()[2]}) for text in generate_sentences(100)]
    Path("data.jsonl").write_text("\n".join(records))
    argv = "finetune", custom_run.dir, "--data=data.jsonl", "--seeds=1", "--epochs=1", CLASS_FLAG
    assert "--out saves a transformers classifier" in run_cli_expecting_error(capsys, *argv, "--out=out")
    run_cli_json(capsys, *argv)
    assert sys.modules["scaled"].ScaledBERT.call_count == 3  # 90 training examples, in batches of 32


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        ("scaled", "must be MODULE:NAME"),
        ("scaled.py:ScaledBERT", "must be MODULE:NAME"),
        ("absent:BERT", "No module named 'absent'"),
        ("scaled:Absent", "no class or function Absent"),
        ("rampbert:BERTConfig", "not a subclass of rampbert.BERT"),
    ],
)
def test_invalid_class_is_rejected(custom_run, capsys, reference, message):
    assert message in run_cli_expecting_error(capsys, "eval", custom_run.dir, "--model-class", reference)
