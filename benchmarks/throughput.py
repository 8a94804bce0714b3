"""Training throughput of rampbert against each `transformers` baseline on one config, in separate processes.

python -m benchmarks.throughput CONFIG [--peers eager-compiled ...] [--section.key=value ...]

benchmarks/contenders.py defines the names of the baselines.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

from benchmarks.contenders import ATTENTION_IMPLEMENTATIONS, Contender, check_contender_name
from benchmarks.isolate import Worker
from rampbert.benchmarking.meters import get_peak_memory
from rampbert.config import Config, load_config, parse_overrides
from rampbert.training.runtime import resolve_runtime
from rampbert.training.schedule import Schedule, StepHyperparameters
from rampbert.training.startup.resolution import resolve_config
from rampbert.utils.device import resolve_device
from rampbert.utils.display import Table

DEFAULT_BASELINES = ["eager-compiled", "sdpa-compiled", "eager", "sdpa", "eager-compiled-stock"]
WARMUP_STEPS = 2


def measure_throughput(implementation: str, config: Config) -> dict[str, float]:
    """Train with the contender of this name. Return the median throughput, the peak memory and the last loss."""
    contender = Contender.parse(implementation)
    overrides = {"run.log_interval": 1, "run.val_interval": None, "run.max_val_seqs": 8}
    config = load_config(contender.configure(config), overrides)
    records: list[dict[str, Any]]
    if not contender.is_baseline:
        from rampbert.training.trainer import train

        with tempfile.TemporaryDirectory() as directory:
            records = train(load_config(config, {"run.dir": Path(directory) / "run"})).metrics
    else:
        from benchmarks.baseline import create_hf_model, run_baseline_steps
        from rampbert.model.encoder import BERT
        from rampbert.model.hf_conversion import convert_weights_to_hf

        runtime = resolve_runtime(config.run)
        config, model_config, corpus, schedule = resolve_config(config, runtime)
        attention = ATTENTION_IMPLEMENTATIONS[contender.base]
        model = create_hf_model(model_config, corpus, runtime, attention, config.train.seed)
        steps = iter(partial(schedule.advance, 0.0), None)
        torch.manual_seed(config.train.seed)  # rampbert's initial weights, so that `last_loss` is comparable
        model.load_state_dict(convert_weights_to_hf(BERT(model_config).state_dict(), config.model.arch), strict=False)
        records = list(run_baseline_steps(model, config, corpus, runtime, steps, contender))
    step_records = [record for record in records if "loss" in record]
    return {
        "tokens_per_s": statistics.median(record["tokens_per_s"] for record in step_records[WARMUP_STEPS:]),
        "peak_mb": get_peak_memory(resolve_device(config.run.device)) / 1e6,
        "last_loss": step_records[-1]["loss"],
    }


def intercept_steps(callback: Callable[[StepHyperparameters | None], None]) -> AbstractContextManager[Any]:
    """While entered, any contender calls `callback` before each step, and with None after the last one."""
    advance = Schedule.advance

    def advance_and_notify(schedule: Schedule, elapsed_seconds: float) -> StepHyperparameters | None:
        callback(step := advance(schedule, elapsed_seconds))
        return step

    return patch.object(Schedule, "advance", advance_and_notify)


def _train_on_request(parent_connection: Connection, implementation: str, config: Config) -> dict[str, float]:
    """Take one step per message from the parent, and reply with its seconds."""
    start_time = None

    def wait_for_request(step: StepHyperparameters | None) -> None:
        nonlocal start_time
        if start_time is not None:
            parent_connection.send(time.perf_counter() - start_time)
        if step:
            parent_connection.recv()
            start_time = time.perf_counter()

    with intercept_steps(wait_for_request):
        return measure_throughput(implementation, config)


def compare_throughput(config: Config, baseline: str) -> dict[str, Any]:
    """Interleave the steps of rampbert and `baseline`, so that varying host load affects both equally."""
    runtime = resolve_runtime(config.run)
    if skip_reason := Contender.parse(baseline).find_skip_reason(has_gpu=runtime.device.type == "cuda"):
        return {"baseline": baseline, "skipped": skip_reason}
    batch_sizes = resolve_config(config, runtime)[-1].batch_sizes
    with (
        Worker(_train_on_request, "rampbert", config) as rampbert_worker,
        Worker(_train_on_request, baseline, config) as baseline_worker,
    ):
        timings = [[rampbert_worker.resume(), baseline_worker.resume()] for _ in range(batch_sizes.step_count)]
        results = rampbert_worker.receive(), baseline_worker.receive()
    seconds = np.array(timings)[WARMUP_STEPS:-1]  # the last step includes saving a checkpoint
    tokens = batch_sizes.to_array()[WARMUP_STEPS:-1, None] * config.train.seq_len
    p25, median, p75 = np.percentile(seconds[:, 1] / seconds[:, 0], [25, 50, 75])
    comparison = {"baseline": baseline, "ratio": median, "quartiles": f"{p25:.2f} to {p75:.2f}"}
    for prefix, result, throughput in zip(("", "baseline_"), results, np.median(tokens / seconds, 0), strict=True):
        comparison |= {prefix + name: value for name, value in (result | {"tokens_per_s": throughput}).items()}
    return comparison


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("config")
    parser.add_argument("--peers", nargs="+", default=DEFAULT_BASELINES, type=check_contender_name)
    args, overrides = parser.parse_known_args()
    config = load_config(args.config, parse_overrides(overrides))
    print(Table([compare_throughput(config, baseline) for baseline in args.peers]))


if __name__ == "__main__":
    main()
