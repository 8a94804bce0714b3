import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from distributed_helpers import ENV, TORCHRUN, assert_runs_close, get_loopback_flags, launch_jobs, read_rank_results
from helpers import (
    ROOT,
    assert_same_run,
    get_metric_values,
    patch_train_step,
    read_metrics,
    train_until,
    write_config_file,
)

import rampbert
from rampbert.checkpoint.state import read_trainer_tensors
from rampbert.distributed.host_sync import HostSynchronizer

pytestmark = pytest.mark.xdist_group("data_parallel")  # so that one worker launches the ranks

# Neither the micro-batch size (5) nor the validation sequence count (31) is divisible by the world size.
UNEVEN_OPTIONS = {
    "train__micro_batch_size": 5,
    "train__max_batch_size": 15,
    "run__max_val_seqs": 31,
    "train__eps": 1e-5,
}
UNEVEN_OPTIONS |= {"train__max_grad_norm": 0.5, "run__val_interval": 3}
MUON_OPTIONS = {"train__optimizer": "Muon", "train__muon_normalize_rows": True}
NOISE_OPTIONS = {"train__anneal_batch_size": False, "train__max_steps": 5, "run__max_rows_per_pass": 2}
QUANTIZATION_OPTIONS = UNEVEN_OPTIONS | {"train__quantization": "int4", "train__quantization_frac": 0.5}
PER_DEVICE_OPTIONS = {"train__micro_batch_size": None, "train__per_device_batch_size": 2}


@pytest.fixture(scope="module")
def runs_root(make_tiny_config, tmp_path_factory):
    """Run all jobs in one two-rank torchrun launch, and return the parent of their run directories."""
    root, jobs = tmp_path_factory.mktemp("ranks"), []

    def add_job(name, parallel, options=UNEVEN_OPTIONS, **job_options):
        config = make_tiny_config(run__dir=root / name, run__parallel=parallel, **options)
        config.train.micro_batch_size = options.get("train__micro_batch_size", 4)  # the value before resolution
        jobs.append({"config_path": str(write_config_file(config, root / f"{name}.yaml")), **job_options})

    rampbert.train(make_tiny_config(run__dir=root / "single", **UNEVEN_OPTIONS))
    for parallel in ("ddp", "fsdp"):
        add_job(parallel, parallel)
        add_job(
            f"{parallel}-unfused",
            parallel,
            UNEVEN_OPTIONS | {"train__fused": False, "run__recompute": True, "run__max_rows_per_pass": 1},
        )
        add_job(f"{parallel}-muon", parallel, UNEVEN_OPTIONS | MUON_OPTIONS)
        add_job(f"{parallel}-to-single", parallel, stop_after=4)
        train_until(make_tiny_config(run__dir=root / f"single-to-{parallel}", **UNEVEN_OPTIONS), 4)
        add_job(f"single-to-{parallel}", parallel)
        add_job(f"{parallel}-nan", parallel, nan_steps=[3])
        add_job(f"{parallel}-diverged", parallel, nan_steps=list(range(3, 9)))
        add_job(f"{parallel}-dropout", parallel, {"model__dropout": 0.1})
        add_job(f"{parallel}-dropout-resumed", parallel, {"model__dropout": 0.1}, stop_after=3)
        add_job(f"{parallel}-dropout-resumed", parallel, {"model__dropout": 0.1})
        add_job(f"{parallel}-fp8", parallel, UNEVEN_OPTIONS | {"run__precision": "fp8"})
        add_job(f"{parallel}-quantized", parallel, QUANTIZATION_OPTIONS)
    add_job("reducer", "ddp", use_reducer=True)
    add_job(
        "rarely-logged",
        "ddp",
        {"run__log_interval": 1000, "train__max_steps": 500, "train__epochs": None},
        stop_after=20,
    )
    add_job("fsdp-noise", "fsdp", NOISE_OPTIONS)
    add_job("timed", "ddp", {"train__max_minutes": 0.08, "train__max_steps": None, "train__epochs": None})
    add_job("per-device", "ddp", PER_DEVICE_OPTIONS, stop_after=2)
    launch_jobs(root, jobs, rank_count=2)
    return root


@pytest.mark.parametrize(
    "name", ["ddp", "fsdp", "reducer", "ddp-unfused", "fsdp-unfused", "single-to-ddp", "single-to-fsdp"]
)
def test_two_ranks_match_single_process(runs_root, name):
    assert_runs_close(runs_root / name, runs_root / "single")
    rank0_result, rank1_result = read_rank_results(runs_root, name)
    assert rank0_result == rank1_result
    assert get_metric_values(rank1_result["records"])[-1] == get_metric_values(read_metrics(runs_root / name))[-1]


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_muon_on_two_ranks_matches_single_process(runs_root, make_tiny_config, parallel):
    single_process_run = rampbert.train(make_tiny_config(**UNEVEN_OPTIONS | MUON_OPTIONS))
    # Muon orthogonalizes in bf16, which amplifies rounding errors.
    assert get_metric_values(read_metrics(runs_root / f"{parallel}-muon")) == pytest.approx(
        get_metric_values(single_process_run.metrics), rel=2e-3
    )


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_quantized_ranks_match_single_process(runs_root, make_tiny_config, parallel):
    single_process_run = rampbert.train(make_tiny_config(**QUANTIZATION_OPTIONS))
    for field in ("loss", "val_loss"):
        assert get_metric_values(read_metrics(runs_root / f"{parallel}-quantized"), field) == pytest.approx(
            get_metric_values(single_process_run.metrics, field), abs=5e-5
        )


def test_ranks_take_identical_steps_under_time_budget(runs_root):
    rank0_result, rank1_result = read_rank_results(runs_root, "timed")
    assert rank0_result == rank1_result and "checksum" in rank0_result


def test_gradients_are_reduced_once_per_step(runs_root):
    assert read_rank_results(runs_root, "ddp")[0]["reduction_count"] == 8
    assert (
        read_rank_results(runs_root, "fsdp")[0]["reduction_count"] == (8 + 1) * 3
    )  # step 5 measures the noise scale; three modules


def test_fsdp_noise_scale_matches_single_process(runs_root, make_tiny_config):
    # The two ranks' first passes together are the first micro-batch. FSDP measures step 5 alone.
    with patch_train_step(lambda train_step: train_step.noise_scale.means.zero_(), [5]):
        single_process_run = rampbert.train(make_tiny_config(**NOISE_OPTIONS | {"run__max_rows_per_pass": 4}))
    expected, actual = (
        read_trainer_tensors(directory / "checkpoints/step-00000005")["noise_scale/means"]
        for directory in (single_process_run.dir, runs_root / "fsdp-noise")
    )
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=0)
    assert "noise_scale" in read_metrics(runs_root / "fsdp-noise")[4] and expected.count_nonzero() == 2


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_signal_to_one_rank_stops_both_and_single_process_resumes(runs_root, make_tiny_config, parallel):
    run_directory = runs_root / f"{parallel}-to-single"
    assert read_metrics(run_directory)[-1]["step"] == 4
    assert_runs_close(
        rampbert.train(make_tiny_config(run__dir=run_directory, **UNEVEN_OPTIONS)).dir, runs_root / "single"
    )


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_resume_is_bitwise_identical_on_two_ranks(runs_root, parallel):
    assert_same_run(runs_root / f"{parallel}-dropout-resumed", runs_root / f"{parallel}-dropout")


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_nan_on_one_rank_skips_step_or_diverges_on_both(runs_root, parallel):
    assert get_metric_values(read_metrics(runs_root / f"{parallel}-nan"), "skipped_steps") == [0, 0, 1, 1, 1, 1, 1, 1]
    rank0_result, rank1_result = read_rank_results(runs_root, f"{parallel}-nan")
    assert rank0_result == rank1_result
    assert all("diverged" in result["error"] for result in read_rank_results(runs_root, f"{parallel}-diverged"))


def test_global_batch_size_is_kept_when_world_size_changes(runs_root, make_tiny_config):
    run = rampbert.train(make_tiny_config(run__dir=runs_root / "per-device", **PER_DEVICE_OPTIONS))
    assert get_metric_values(run.metrics, "batch_size") == get_metric_values(
        rampbert.train(make_tiny_config()).metrics, "batch_size"
    )


def test_fsdp_with_eight_bit_optimizer_is_rejected(make_tiny_config):
    pytest.importorskip("bitsandbytes")
    with pytest.raises(rampbert.UserError, match="cannot be sharded"):
        rampbert.train(make_tiny_config(train__eight_bit=True, run__parallel="fsdp"))


def wait_for_checkpoint(process):
    while not list(Path("run").glob("checkpoints/step-*")):
        assert process.poll() is None
        time.sleep(0.02)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the worker PID from /proc")
def test_two_nodes_finish_after_worker_is_killed(make_tiny_config):
    options = {"train__max_steps": 150, "run__save_interval": 10}
    port = get_loopback_flags()[1].partition("=")[2]
    launch_flags = [
        "--nnodes=2",
        "--max-restarts=3",
        "--rdzv-backend=c10d",
        f"--rdzv-endpoint=127.0.0.1:{port}",
        "--local-addr=127.0.0.1",
    ]
    command = [
        *TORCHRUN,
        *launch_flags,
        ROOT / "train.py",
        write_config_file(make_tiny_config(run__dir="run", **options)),
    ]
    nodes = [subprocess.Popen(command, env=ENV) for _ in range(2)]
    try:
        wait_for_checkpoint(nodes[1])
        (worker,) = Path(f"/proc/{nodes[1].pid}/task/{nodes[1].pid}/children").read_text().split()
        os.kill(int(worker), signal.SIGKILL)
        assert not Path("run/final").exists()
        assert [node.wait(120) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.kill()
    expected = get_metric_values(rampbert.train(make_tiny_config(**options)).metrics)
    assert get_metric_values(read_metrics("run")) == pytest.approx(expected, rel=1e-3)


def test_torchrun_forwards_sigterm_and_checkpoint_is_saved(make_tiny_config):
    config = make_tiny_config(run__dir="run", train__max_steps=10**6, train__epochs=None, run__save_interval=5)
    command = [*TORCHRUN, "--nproc-per-node=2", *get_loopback_flags(), ROOT / "train.py", write_config_file(config)]
    with subprocess.Popen(command, env=ENV) as process:
        wait_for_checkpoint(process)
        process.terminate()
    latest_checkpoint = max(Path("run").glob("checkpoints/step-*"))
    assert int(latest_checkpoint.name[5:]) == read_metrics("run")[-1]["step"]


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_fp8_ranks_agree_and_record_the_amax_of_the_whole_batch(runs_root, make_tiny_config, parallel):
    single = rampbert.train(make_tiny_config(run__precision="fp8", **UNEVEN_OPTIONS))
    rank0_result, rank1_result = read_rank_results(runs_root, f"{parallel}-fp8")
    assert rank0_result == rank1_result
    assert get_metric_values(rank0_result["records"]) == pytest.approx(get_metric_values(single.metrics), abs=0.01)
    histories = [
        read_trainer_tensors(max(directory.glob("checkpoints/*")))["fp8_scaler/amax_history"][7]  # of step 1
        for directory in (runs_root / f"{parallel}-fp8", single.dir)
    ]
    torch.testing.assert_close(*histories, rtol=0.02, atol=0)


def test_signal_on_one_rank_stops_both_between_log_steps(runs_root):
    (checkpoint,) = (runs_root / "rarely-logged").glob("checkpoints/*")
    assert 20 <= int(checkpoint.name.rpartition("-")[2]) <= 40


@pytest.mark.parametrize("step_seconds, expected_steps", [(0.009, [1, 3, 7, 15, 26, 30]), (1.0, list(range(1, 31)))])
def test_hosts_synchronize_at_an_interval_of_time(step_seconds, expected_steps):
    hosts = HostSynchronizer(Mock(world_size=2, all_reduce_max=lambda *values: values), 0.0)
    stop_codes = {step: hosts.synchronize(1, step * step_seconds, is_required=step == 30)[0] for step in range(1, 31)}
    assert [step for step, code in stop_codes.items() if code] == expected_steps
