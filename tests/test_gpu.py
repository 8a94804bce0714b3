"""End-to-end runs on a GPU. The kernel tests also use a GPU if one is available."""

import json
import random
import subprocess
from pathlib import Path

import pytest
import torch
from helpers import (
    ROOT,
    assert_same_run,
    create_small_model,
    generate_sentences,
    get_metric_values,
    requires_gpu,
    train_until,
    write_config_file,
)
from test_distributed import ENV, TORCHRUN, get_loopback_flags
from test_train_step import create_batch, create_train_step

import rampbert
from rampbert.evaluate import evaluate
from rampbert.training.cuda_graph import _raise_on_host_sync
from rampbert.training.runtime import Runtime
from rampbert.utils.errors import OutOfMemoryError

pytestmark = requires_gpu
GPU_OPTIONS = {"run__device": "cuda", "run__precision": "auto", "model__d_model": 128, "model__ffn_hidden_size": 256}
GPU_OPTIONS |= {"train__seq_len": 128, "train__micro_batch_size": 32, "train__max_batch_size": 64, "train__epochs": 20}
VARIANTS = {
    "compiled": {"run__compile": True},
    "classic fp16": {"model__arch": "classic", "run__precision": "fp16", "run__kernels": "triton"},
    "muon": {"train__optimizer": "Muon", "train__head_start": True, "run__recompute": True, "train__train_workers": 2},
    "deterministic": {"run__kernels": "torch", "run__deterministic": True, "train__document_attention": True},
    "fp8": {"run__precision": "fp8", "run__kernels": "triton", "train__optimizer": "Muon"},
    "fp8 classic": {"run__precision": "fp8", "model__arch": "classic", "run__kernels": "triton", "run__compile": True},
    "eight bit": {"train__eight_bit": True, "run__kernels": "triton"},
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_resumed_run_matches_uninterrupted_run(make_tiny_config, variant):
    if variant == "eight bit":
        pytest.importorskip("bitsandbytes")
    if variant.startswith("fp8") and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs a GPU with FP8")
    options = GPU_OPTIONS | {"model__dropout": 0.1} | VARIANTS[variant]
    uninterrupted = rampbert.train(make_tiny_config(**options))
    train_until(make_tiny_config(run__dir="run", **options), 3)
    assert_same_run(rampbert.train(make_tiny_config(run__dir="run", **options)).dir, uninterrupted.dir)


def test_gpu_losses_match_cpu_losses(make_tiny_config, prepared_directory):
    gpu_run = rampbert.train(make_tiny_config(run__kernels="triton", **GPU_OPTIONS))
    cpu_run = rampbert.train(make_tiny_config(**GPU_OPTIONS | {"run__device": "cpu", "run__precision": "fp32"}))
    assert get_metric_values(gpu_run.metrics) == pytest.approx(get_metric_values(cpu_run.metrics), abs=0.02)
    assert evaluate(gpu_run.dir, prepared_directory)["val_loss"] == pytest.approx(
        get_metric_values(cpu_run.metrics, "val_loss")[-1], abs=0.02
    )


@pytest.mark.parametrize("arch, kernels", [("modern", "triton"), ("classic", "triton"), ("modern", "torch")])
def test_cuda_graph_run_is_bitwise_identical(make_tiny_config, capsys, arch, kernels):
    options = GPU_OPTIONS | {"model__dropout": 0.1, "model__arch": arch, "run__kernels": kernels}
    options |= {"train__micro_batch_size": 4, "train__negatives": 16} if kernels == "torch" else {}
    captured_run = rampbert.train(make_tiny_config(**options))
    assert capsys.readouterr().err.count("CUDA graph") == 1  # the start-up line only, with no fallback warning
    assert_same_run(captured_run.dir, rampbert.train(make_tiny_config(run__cuda_graph=False, **options)).dir)


def test_cuda_graph_follows_the_start_of_quantization(make_tiny_config, capsys):
    pytest.importorskip("torchao")
    options = GPU_OPTIONS | {"run__kernels": "triton", "train__quantization": "int4", "train__quantization_frac": 0.5}
    captured_run = rampbert.train(make_tiny_config(**options))
    assert "CUDA graph is off" not in capsys.readouterr().err
    assert_same_run(captured_run.dir, rampbert.train(make_tiny_config(run__cuda_graph=False, **options)).dir)


def change_dropout(run, record):
    run.model.embeddings.drop.p = 0.5 if record["step"] >= 3 else 0.0


def freeze_block(run, record):
    run.model.blocks[0].requires_grad_(record["step"] not in (3, 4))


def anneal_dropout(run, record):
    run.model.embeddings.drop.p = record["step"] / 20


def scale_weights(run, record):
    run.model.head.bias.data.mul_(0.5)


@pytest.mark.parametrize("callback", [change_dropout, freeze_block, anneal_dropout, scale_weights])
def test_cuda_graph_follows_callbacks(make_tiny_config, capsys, monkeypatch, callback):
    options, replays, replay = GPU_OPTIONS | {"run__kernels": "triton"}, [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(1) or replay(graph))
    run = rampbert.train(make_tiny_config(**options), model=lambda config: rampbert.BERT(config), callbacks=[callback])
    assert ("keeps changing" in capsys.readouterr().err) == (callback is anneal_dropout) and len(replays) >= 8
    expected = rampbert.train(make_tiny_config(run__cuda_graph=False, **options), callbacks=[callback])
    assert_same_run(run.dir, expected.dir)


def test_two_ranks_with_cuda_graphs_match_ddp(make_tiny_config, capfd):
    """Both ranks share one GPU, over gloo. The model is large enough that the GPU lags behind the host."""
    options = GPU_OPTIONS | {"model__d_model": 1024, "model__n_heads": 16, "model__ffn_hidden_size": 4096}
    options |= {"train__micro_batch_size": 128, "train__max_batch_size": 256, "run__kernels": "triton"}
    configs = [make_tiny_config(run__dir=str(value), run__cuda_graph=value, **options) for value in (True, False)]
    jobs = [{"config_path": write_config_file(config, f"{config.run.dir}.yaml")} for config in configs]
    Path("jobs.json").write_text(json.dumps(jobs))
    command = [*TORCHRUN, "--nproc-per-node=2", *get_loopback_flags(), ROOT / "tests/distributed_worker.py"]
    subprocess.run([*command, "jobs.json", "--share-gpu"], env=ENV, check=True, timeout=300)
    graph, other_rank, ddp = (
        json.loads(Path(f"{name}.json").read_text()) for name in ("True.yaml.0", "True.yaml.1", "False.yaml.0")
    )
    assert "CUDA graph is off" not in capfd.readouterr().err
    assert graph == other_rank and graph["reduction_count"] == 0 < ddp["reduction_count"]
    for field in ("loss", "grad_norm"):
        expected = get_metric_values(ddp["records"], field)
        assert get_metric_values(graph["records"], field) == pytest.approx(expected, rel=1e-3)


def test_forward_size_shrinks_to_fit_memory_and_keeps_the_losses(make_tiny_config):
    options = GPU_OPTIONS | {"run__kernels": "triton", "train__max_batch_size": 2048, "train__max_steps": 4}
    options |= {"train__anneal_batch_size": False, "train__epochs": None, "train__optimizer": "Muon"}
    unlimited = rampbert.train(make_tiny_config(**options))
    torch.cuda.empty_cache()
    limit_bytes = torch.cuda.memory_reserved() + 500e6
    torch.cuda.set_per_process_memory_fraction(limit_bytes / torch.cuda.mem_get_info()[1])
    try:
        limited = rampbert.train(make_tiny_config(**options))
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    sizes = [json.loads((run.dir / "run.json").read_text())["forward"]["sizes"][0] for run in (limited, unlimited)]
    assert 32 <= sizes[0] < sizes[1] == 2048
    assert get_metric_values(limited.metrics) == pytest.approx(get_metric_values(unlimited.metrics), abs=0.005)


def test_muon_step_never_waits_for_the_device():
    model = create_small_model().cuda()
    train_step = create_train_step(model, Runtime(torch.device("cuda")), optimizer="Muon", muon_normalize_rows=True)
    train_step([create_batch(3, 2)])
    with _raise_on_host_sync():
        metrics = train_step([create_batch(3, 2)])
    assert metrics["grad_norm"] > 0


@pytest.mark.parametrize(
    "activation, expected_message",
    [(lambda x: x / x.max().item(), "synchronizes"), (lambda x: x * random.random(), "a pass changes random")],
)
def test_uncapturable_model_falls_back_without_cuda_graph(
    make_tiny_config, capsys, monkeypatch, activation, expected_message
):
    monkeypatch.setattr("rampbert.model.encoder.gelu", activation)
    assert rampbert.train(make_tiny_config(run__kernels="torch", **GPU_OPTIONS)).finished
    assert expected_message in capsys.readouterr().err


def test_finetuning_reaches_high_accuracy(make_tiny_config):
    Path("a.csv").write_text(
        "text,label\n" + "".join(f'"{text}",{text.split()[2]}\n' for text in generate_sentences(600))
    )
    report = rampbert.finetune(
        rampbert.train(make_tiny_config()).dir, data="a.csv", seeds=1, epochs=12, lr=4e-3, device="cuda"
    )
    assert report["results"][0]["mean"] > 0.9


def test_bench_reads_nvml_energy_counter(make_tiny_config):
    report = rampbert.bench(make_tiny_config(run__kernels="triton", **GPU_OPTIONS), steps=100)
    assert 10 < report["watts"] < 2000 and 0 < report["share_of_peak"] < 1


def test_out_of_memory_error_names_config_keys(make_tiny_config):
    with pytest.raises(OutOfMemoryError, match="run.max_rows_per_pass"):
        rampbert.train(make_tiny_config(**GPU_OPTIONS), callbacks=[lambda *_: torch.empty(2**40, device="cuda")])
