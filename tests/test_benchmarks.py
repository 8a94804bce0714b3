"""The comparisons in benchmarks/. Each spawned worker imports this module, so `transformers` is imported lazily."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from helpers import ROOT

import rampbert
from benchmarks import concurrent_compile, contenders, gpu_parts, synthetic_data
from benchmarks.contenders import ATTENTION_IMPLEMENTATIONS, Contender
from benchmarks.gpu_check import run_checks
from benchmarks.isolate import run_in_subprocess
from benchmarks.report import add_ratios
from benchmarks.throughput import compare_throughput, measure_throughput
from rampbert.data.masking import create_random_batch
from rampbert.model.hf_conversion import convert_weights_to_hf
from rampbert.training.runtime import Runtime
from rampbert.training.startup.resolution import resolve_config


def create_small_settings(directory, contender_names=None):
    overrides = gpu_parts.SMALL_OVERRIDES | synthetic_data.write_corpus(directory, 64, 8192)
    return gpu_parts.Settings(directory, overrides, True, contender_names, 300, time.monotonic() + 600)


def test_gpu_check_small_mode_passes_on_cpu():
    pytest.importorskip("triton")
    report_path = Path("report.json").resolve()
    parts = ["headline", "shipped_config", "kernels_are_right", "kernel_times", "same_loss"]
    names = ["rampbert-torch", "sdpa-tuned", "flex-tuned"]
    command = [sys.executable, "-m", "benchmarks.gpu_check", "--small", "--out", report_path, "--parts", *parts]
    status = subprocess.run([*command, "--contenders", *names], cwd=ROOT).returncode
    rows = {name: part["rows"] for name, part in json.loads(report_path.read_text())["parts"].items()}
    assert [row for part in rows.values() for row in part if {"error", "compile_error"} & set(row)] == []
    assert status == 0 and list(rows) == parts
    skipped, native, baseline = rows["headline"]
    assert skipped["skipped"] == "needs a GPU"
    assert native["ratio"] == pytest.approx(native["tokens_per_s"] / baseline["tokens_per_s"])
    assert native["last_loss"] == pytest.approx(baseline["last_loss"], abs=0.01)
    assert [row["caches"] for row in rows["shipped_config"] if row["first_step_s"] > 0] == ["cold", "warm"]


def test_interleaved_baseline_reaches_same_loss(make_tiny_config):
    result = compare_throughput(make_tiny_config(train__max_batch_size=4), "eager")
    assert result["last_loss"] == pytest.approx(result["baseline_last_loss"], abs=1e-4)


def test_tuned_baseline_trains_to_same_loss(make_tiny_config):
    config = make_tiny_config(train__max_batch_size=4, train__document_attention=True, model__local_window=4)
    native, tuned = (measure_throughput(name, config)["last_loss"] for name in ("rampbert", "sdpa-tuned"))
    assert tuned == pytest.approx(native, abs=1e-4)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("has_documents", [False, True])
@pytest.mark.parametrize("name", ["eager-tuned", "sdpa-tuned-flash", "flex-tuned"])
@torch.no_grad()
@torch.compiler.set_stance("force_eager")
def test_tuned_baseline_applies_window_and_document_masks(make_tiny_config, name, has_documents):
    from benchmarks.baseline import create_hf_model
    from benchmarks.tuned_baseline import TunedLoss

    contender, runtime = Contender.parse(name), Runtime(torch.device("cpu"))
    config = make_tiny_config(model__local_window=4, model__init_std=0.3)  # large weights make the masks matter
    config, model_config, corpus, _ = resolve_config(config, runtime)
    native = rampbert.BERT(model_config)
    model = create_hf_model(model_config, corpus, runtime, ATTENTION_IMPLEMENTATIONS[contender.base], seed=0)
    model.load_state_dict(convert_weights_to_hf(native.state_dict(), "modern"), strict=False)
    batch = create_random_batch(config.train, model_config.vocab_size, 3)
    if has_documents:
        batch["document_ids"] = (torch.rand(3, 16) < 0.2).cumsum(1, dtype=torch.int32)
    assert TunedLoss(model, contender, runtime)(batch).item() == pytest.approx(native(**batch).item(), abs=1e-4)


def test_document_offsets_start_a_document_at_each_row():
    from benchmarks.tuned_baseline import compute_document_offsets

    offsets = compute_document_offsets(torch.tensor([[0, 0, 0], [0, 1, 1], [0, 1, 2]]))
    assert offsets.dtype == torch.int32 and offsets.tolist() == [0, 3, 4, 6, 7, 8, 9]


@pytest.mark.parametrize("name", ["sdp", "sdpa-fp8", "rampbert-tuned", "sdpa-tuned-classic"])
def test_invalid_contender_is_rejected(name):
    with pytest.raises(ValueError, match=name):
        Contender.parse(name)


def test_contender_with_missing_package_is_skipped(make_tiny_config, monkeypatch):
    monkeypatch.setattr(contenders, "find_spec", lambda _: None)
    assert compare_throughput(make_tiny_config(), "sdpa-tuned-fp8")["skipped"] == "torchao is not installed"
    assert Contender.parse("flash2-tuned").find_skip_reason(has_gpu=True) == "flash_attn is not installed"
    assert Contender.parse("rampbert-triton-fp8").find_skip_reason(has_gpu=True) is None


@pytest.mark.parametrize("part", ["headline", "mask_30", "length_512", "long_inputs"])
def test_training_parts_have_valid_contenders_and_equal_micro_batch_tokens(part, monkeypatch):
    monkeypatch.setattr(gpu_parts, "measure_contenders", lambda configs, names, *_: (configs, names))
    configs, names = gpu_parts.PARTS[part](gpu_parts.Settings(Path(), {}, False, None, 1, 1))
    assert {config.train.micro_batch_size * config.train.seq_len for config in configs.values()} == {32_768}
    assert {Contender.parse(name).is_baseline for name in names} == {False, True}


def test_finetune_part_scores_same_sequences(tmp_path, monkeypatch):
    pytest.importorskip("accelerate")
    monkeypatch.setattr("benchmarks.finetune.keep_freed_memory", lambda _: None)
    monkeypatch.setattr(gpu_parts.Settings, "run_isolated", lambda _, function, *arguments: function(*arguments))
    rows = list(gpu_parts.measure_finetuning(create_small_settings(tmp_path)))
    assert [row.get("error") for row in rows] == [None] * 4
    assert rows[2]["loss"] == pytest.approx(rows[3]["loss"], abs=0.01)


def test_ratio_is_to_fastest_baseline_of_same_case():
    speeds = [("a", False, 6), ("a", True, 2), ("a", True, 3), ("b", True, 100), ("c", False, 1)]
    rows = [dict(zip(["case", "is_baseline", "tokens_per_s"], values, strict=True)) for values in speeds]
    assert [row.get("ratio") for row in add_ratios(rows)] == [2, 2 / 3, 1, 1, None]


def simulate_contender(parent_connection, name, config):
    if name == "eager":
        os._exit(3)
    parent_connection.send({})
    parent_connection.recv()
    return {"tokens_per_s": 1.0}


def test_gpu_check_keeps_results_after_failures(tmp_path, monkeypatch):
    pytest.importorskip("triton")

    def fail_after_one_row(settings):
        yield {"value": 1}
        raise RuntimeError("expected")

    monkeypatch.setattr(concurrent_compile, "_compile_and_measure", simulate_contender)
    parts = {"failing": fail_after_one_row, "headline": gpu_parts.PARTS["headline"]}
    run_checks(create_small_settings(tmp_path, ["eager", "sdpa"]), parts, Path("report.json"))
    report = json.loads(Path("report.json").read_text())
    assert not report["ok"]
    assert report["parts"]["failing"]["rows"] == [{"value": 1}, {"ok": False, "error": "RuntimeError: expected"}]
    crashed, measured = report["parts"]["headline"]["rows"]
    assert "status 3" in crashed["error"] and measured["ratio"] == 1


def test_subprocess_is_killed_on_timeout():
    with pytest.raises(TimeoutError):
        run_in_subprocess(time.sleep, 600, timeout_seconds=0.5)
