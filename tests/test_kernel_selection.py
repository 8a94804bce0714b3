import json
import os
import subprocess
import sys
from collections import Counter
from unittest.mock import Mock

import pytest
import torch
from helpers import DEVICE, ROOT, get_metric_values

import rampbert
from rampbert.kernels import selection

pytest.importorskip("triton")
SHAPES = selection.KernelShapes(
    1, 8, 1, 8, (None, 2), True, 0.0, predictions_per_seq=3, vocab_size=20, gated_ffn_size=0
)


def select_backends():
    return selection.select_fastest_correct_kernels(SHAPES, torch.device(DEVICE), torch.float32, compiled=False)


def mock_timings(monkeypatch, **seconds):
    monkeypatch.setattr(selection, "_time_case", lambda backend, *_: seconds[backend])


def test_faster_backend_is_selected_logged_and_cached(monkeypatch, capsys):
    mock_timings(monkeypatch, torch=0.002, triton=0.001)
    assert select_backends() == {"attention": "triton", "mlm_loss": "triton"}
    assert "mlm_loss: triton (torch 2.00 ms, triton 1.00 ms)" in capsys.readouterr().err
    mock_timings(monkeypatch, torch=0.001, triton=0.002)
    assert select_backends() == {"attention": "triton", "mlm_loss": "triton"}
    monkeypatch.setenv("RAMPBERT_CACHE", "other_cache")
    assert select_backends() == {"attention": "torch", "mlm_loss": "torch"}


@pytest.mark.parametrize(
    "faulty_kernel", [lambda logits, labels: logits.sum(1), lambda *_: 1 / 0], ids=["wrong", "crashes"]
)
def test_faulty_kernel_is_never_selected(monkeypatch, faulty_kernel):
    mock_timings(monkeypatch, torch=2, triton=1)
    monkeypatch.setattr("rampbert.kernels.mlm_loss_triton.launch_cross_entropy", faulty_kernel)
    assert select_backends() == {"attention": "triton", "mlm_loss": "torch"}


def test_evaluate_kernel_times_both_backends():
    result = selection.evaluate_kernel("mlm_loss", SHAPES, torch.device(DEVICE), torch.float32, compiled=False)
    assert result["reason"].count(" ms") == 2


@pytest.mark.parametrize("arch, compiled", [("modern", True), ("classic", False)])
def test_training_with_triton_matches_pytorch(make_tiny_config, monkeypatch, arch, compiled):
    from rampbert.kernels import geglu_triton

    # Count the launches, because the profiler does not list this operator when a compiled graph calls it.
    monkeypatch.setattr(geglu_triton, "launch_geglu", launch := Mock(wraps=geglu_triton.launch_geglu))
    options = {"model__arch": arch, "model__local_window": 6, "train__max_steps": 3, "run__device": DEVICE}
    options["run__max_rows_per_pass"] = 4
    expected = rampbert.train(make_tiny_config(run__kernels="torch", run__max_val_seqs=4, **options))
    with torch.profiler.profile() as profile:
        actual = rampbert.train(
            make_tiny_config(run__kernels="triton", run__max_val_seqs=4, run__compile=compiled, **options)
        )
    event_names = {event.name for event in profile.events()}
    assert {"rampbert::attention_backward", "rampbert::mlm_loss"} <= event_names
    backward_launches = sum(call.args[1] is not None for call in launch.call_args_list)
    micro_batch_count = get_metric_values(actual.metrics, "sequences")[-1] // 4
    assert backward_launches == (2 * micro_batch_count if arch == "modern" else 0)  # one for each layer
    for field in ("loss", "grad_norm", "val_loss"):
        assert get_metric_values(actual.metrics, field) == pytest.approx(
            get_metric_values(expected.metrics, field), rel=1e-4
        )


def test_kernels_compile_for_ampere_ada_and_hopper():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "benchmarks.compile_kernels", "--json"]
    reports = list(map(json.loads, subprocess.check_output(command, cwd=ROOT, env=environment).splitlines()))
    fp8_kernels = {(report["kernel"], report["arch"]) for report in reports if report["writes_fp8"]}
    assert Counter(arch for _, arch in fp8_kernels) == {89: 7, 90: 9}
    assert Counter(arch for _, arch in {(report["kernel"], report["arch"]) for report in reports}) == {
        80: 6,
        89: 10,
        90: 12,
    }
    for report in reports:
        # The single-tile backward kernel may spill: it holds all of a sequence's scores, to read each input once.
        assert report["spilled_bytes"] <= (256 if report["kernel"] == "single_tile_backward_kernel" else 0), report
        assert report["shared_bytes"] <= (227 if report["arch"] == 90 else 99) * 1024, report
        if report["kernel"].startswith(("single_tile", "forward", "dq", "dkdv")):
            assert report["tensor_cores"] == ("wgmma" if report["arch"] == 90 else "mma.sync"), report
