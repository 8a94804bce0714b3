import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from helpers import assert_same_run, run_cli_expecting_error, run_cli_json, write_config_file
from torch.utils.flop_counter import FlopCounterMode

import rampbert
from rampbert.benchmarking import meters, timing
from rampbert.model.flops import count_flops_per_token
from rampbert.training.runtime import Runtime
from rampbert.training.train_step import TrainStep

CPU = torch.device("cpu")


@pytest.fixture
def mock_clock(monkeypatch):
    """Only training steps advance the time, each by `get_step_seconds(train_step)`."""
    state = SimpleNamespace(now=0.0, get_step_seconds=None)
    call = TrainStep.__call__

    def advance_clock_and_step(train_step, *arguments):
        state.now += state.get_step_seconds(train_step)
        return call(train_step, *arguments)

    monkeypatch.setattr(TrainStep, "__call__", advance_clock_and_step)
    monkeypatch.setattr(timing, "read_synchronized_time", lambda _: state.now)
    return state


def test_report_excludes_warmup_steps(make_tiny_config, mock_clock, capsys, monkeypatch):
    seconds = iter([9, 9, 1, 1, 1, 5])
    mock_clock.get_step_seconds = lambda _: next(seconds)
    monkeypatch.setattr(timing, "create_energy_meter", lambda _: lambda: 30.0)
    report = run_cli_json(
        capsys, "bench", write_config_file(make_tiny_config()), "--steps", 4, "--warmup", 2, "--peak-tflops", 1e-3
    )
    expected = {"step_ms_mean": 2000, "step_ms_p50": 1000, "step_ms_p95": 4400, "sequences_per_s": 8}
    expected |= {"tokens_per_s": 128, "joules_per_step": 30, "watts": 15, "share_of_peak": report["tflops"] * 1e3}
    assert {name: report[name] for name in expected} == pytest.approx(expected)
    assert report["parameters"] == rampbert.plan(make_tiny_config())["parameters"]


def test_bench_runs_without_data_or_energy_counter(make_tiny_config, monkeypatch):
    monkeypatch.setattr(meters, "POWERCAP_DIRECTORY", Path("missing"))
    report = rampbert.bench(make_tiny_config(data__train_path=None, data__vocab_size=77), steps=1, warmup=1)
    assert report["vocab_size"] == 77 and report["watts"] == report["joules_per_step"] == "unavailable"
    assert 0 < report["share_of_peak"] < 1 and not Path("runs").exists()


def test_warmup_greater_than_steps_is_rejected(make_tiny_config, capsys):
    assert "--warmup (3)" in run_cli_expecting_error(
        capsys, "bench", write_config_file(make_tiny_config()), "--steps", 2, "--warmup", 3
    )


def test_search_selects_fastest_micro_batch_that_fits_in_memory(make_tiny_config, mock_clock):
    def get_step_seconds(train_step):
        if train_step.forward_sizes[0] > 128:
            raise torch.OutOfMemoryError
        return {32: 3, 64: 1, 128: 2}[train_step.forward_sizes[0]]

    mock_clock.get_step_seconds = get_step_seconds
    report = rampbert.bench(make_tiny_config(train__max_batch_size=512), steps=1, warmup=1, search=True, peak_tflops=1)
    assert report["micro_batch_size"] == 64
    assert [result["micro_batch_size"] for result in report["search"]] == [32, 64, 128]


def test_rapl_meter_sums_packages_and_handles_wraparound(monkeypatch, tmp_path):
    def write_counters(*values):
        for zone, name, value in zip(["0", "0:0", "1"], ["package-0", "core", "package-1"], values, strict=True):
            (tmp_path / f"intel-rapl:{zone}").mkdir(exist_ok=True)
            for file, text in [("name", name), ("energy_uj", value), ("max_energy_range_uj", 10_000_000)]:
                (tmp_path / f"intel-rapl:{zone}" / file).write_text(f"{text}\n")

    monkeypatch.setattr(meters, "POWERCAP_DIRECTORY", tmp_path)
    write_counters(9_000_000, 0, 0)
    meter = meters.create_energy_meter(CPU)
    write_counters(1_000_000, 700_000, 500_000)
    assert meter() == pytest.approx(2.5)


@pytest.mark.parametrize("arch", ["modern", "classic"])
def test_flops_per_token_matches_flop_counter(make_tiny_config, arch):
    config = make_tiny_config(model__arch=arch)
    model_config = timing._resolve_model_config(config)
    batch = next(timing.create_synthetic_batches(config.train, model_config.vocab_size, Runtime(CPU)))
    with FlopCounterMode(display=False) as counter:
        rampbert.BERT(model_config)(**batch).backward()
    assert count_flops_per_token(model_config, config.train) * 4 * 16 == pytest.approx(
        counter.get_total_flops(), rel=1e-3
    )


def test_profiler_traces_selected_steps_without_changing_results(make_tiny_config, capsys):
    run = rampbert.train(make_tiny_config(run__profile_steps="2,5"))
    assert sorted(path.name for path in (run.dir / "profile").iterdir()) == ["step-2.json", "step-5.json"]
    events = json.loads((run.dir / "profile/step-5.json").read_text())["traceEvents"]
    assert sum(event["name"].startswith("Optimizer.step") for event in events) == 1
    assert "aten::mm" in capsys.readouterr().err
    assert_same_run(run.dir, rampbert.train(make_tiny_config()).dir)
