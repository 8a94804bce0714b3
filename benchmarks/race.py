"""Time-to-loss benchmark: configs/race.yaml against a tuned ModernBertForMaskedLM with `--factor` times the time.

python -m benchmarks.race PREPARED --out DIR [--peer-minutes 7.75] [--factor 3] [--seeds 0 1 2] [--peers SPEC ...]

Each run is a new process with an empty compiler cache, timed from start to exit. `--peers` lists baseline specs, as
D_MODEL:FFN_HIDDEN_SIZE:MAX_LR:COMPILE:N_LAYERS; the best on the first seed also runs the other seeds. Unmodified
`transformers` evaluates every export on the same validation sequences. Results already in DIR are reused.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

from benchmarks.isolate import run_in_subprocess
from rampbert.config import TrainConfig, load_config, parse_overrides
from rampbert.utils.display import Table
from rampbert.utils.filesystem import read_json, write_json

EVAL_SEQUENCE_COUNT = 2048
SPEC_KEYS = ["model.d_model", "model.ffn_hidden_size", "train.max_lr", "run.compile", "model.n_layers"]
DEFAULT_SPECS = ["96:192:8e-3:false:2"]  # the best in studies/baseline.yaml
BASELINE_CONFIG = {
    "model": {"n_layers": 4, "n_heads": 4},
    "train": {"seq_len": 128, "micro_batch_size": 32, "max_batch_size": 32, "mask_prob": 0.3, "epochs": None},
    "run": {"compile": True, "max_val_seqs": 1},
}


def train_baseline(overrides: dict[str, Any], run_directory: Path, start_time: float) -> int:
    """Train and export the baseline within `train.max_minutes` of `start_time`. Return the training token count."""
    from benchmarks.baseline import create_hf_model, run_baseline_steps
    from rampbert.training.runtime import resolve_runtime
    from rampbert.training.schedule import TimeBudgetSchedule
    from rampbert.training.startup.resolution import resolve_config

    config = load_config(None, BASELINE_CONFIG | overrides)
    runtime = resolve_runtime(config.run, config.train.max_minutes)
    config, model_config, corpus, schedule = resolve_config(config, runtime)
    model = create_hf_model(model_config, corpus, runtime, "eager", config.train.seed)
    assert isinstance(schedule, TimeBudgetSchedule)
    schedule.reserve_exit_time(model.num_parameters(), eval_sequence_count=0, use_wandb=False)
    steps = iter(lambda: schedule.advance(time.monotonic() - start_time), None)
    deque(run_baseline_steps(model, config, corpus, runtime, steps), maxlen=0)
    model.save_pretrained(run_directory / "final")
    corpus.tokenizer.save(str(run_directory / "final/tokenizer.json"))  # for `rampbert finetune`
    return schedule.sequences * config.train.seq_len


def run_baseline(spec: str, overrides: dict[str, Any], run_directory: Path) -> int:
    """Train the baseline of `spec` in a new process. Return the training token count."""
    spec_overrides = dict(zip(SPEC_KEYS, spec.split(":"), strict=False))
    return run_in_subprocess(train_baseline, overrides | spec_overrides, run_directory, time.monotonic())


def run_rampbert(overrides: dict[str, Any], run_directory: Path) -> int:
    """Train configs/race.yaml in a new process. Return the training token count."""
    from rampbert.metrics.logger import read_metrics

    flags = [f"--{name}={value}" for name, value in (overrides | {"run.dir": run_directory}).items()]
    subprocess.run([sys.executable, "-m", "rampbert", "train", "race", *flags], check=True)
    return read_metrics(run_directory)["tokens"][-1]


def compute_validation_loss(model_directory: Path, data_path: str) -> float:
    """Return the mean loss per masked token, computed by `transformers`."""
    import torch
    import transformers

    from benchmarks.baseline import create_dense_labels
    from rampbert.data.dataloader import EvalDataset
    from rampbert.data.tokenizer import load_tokenizer

    model = transformers.AutoModelForMaskedLM.from_pretrained(model_directory, sparse_prediction=True).eval()
    dataset = EvalDataset(data_path, load_tokenizer(data_path), TrainConfig(seq_len=128), "val", EVAL_SEQUENCE_COUNT)
    loss_sum, total_token_count = 0.0, 0.0
    for batch in dataset.iterate_batches(32):
        token_count = (batch["labels"] >= 0).sum().item()
        with torch.no_grad():
            loss_sum += token_count * model(batch["input_ids"], labels=create_dense_labels(batch)).loss.item()
        total_token_count += token_count
    return loss_sum / total_token_count


def get_result(train: Callable[..., int], name: str, overrides: dict[str, Any], output_root: Path) -> dict[str, Any]:
    """Return the run's result.json. If it is missing, first time `train` and evaluate its export."""
    minutes, seed = overrides["train.max_minutes"], overrides["train.seed"]
    run_directory = output_root / f"{name.replace(':', '-')}_{minutes:.2f}min_seed{seed}"
    if not (result_path := run_directory / "result.json").exists():
        with (
            tempfile.TemporaryDirectory() as cache_directory,
            patch.dict(os.environ, TMPDIR=cache_directory, TORCHINDUCTOR_CACHE_DIR=cache_directory),
        ):
            start_time = time.monotonic()
            tokens = train(overrides, run_directory)
            seconds = time.monotonic() - start_time
        loss = run_in_subprocess(compute_validation_loss, run_directory / "final", overrides["data.train_path"])
        write_json(result_path, {"run": name, "seed": seed, "seconds": seconds, "tokens": tokens, "loss": loss})
    return read_json(result_path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("data")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--peer-minutes", type=float, default=7.75)
    parser.add_argument("--factor", type=float, default=3)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--peers", nargs="+", default=DEFAULT_SPECS)
    args, override_flags = parser.parse_known_args()

    def create_overrides(seed: int, minutes: float) -> dict[str, Any]:
        return {"data.train_path": args.data, "train.seed": seed, "train.max_minutes": minutes}

    def get_baseline_result(spec: str, seed: int) -> dict[str, Any]:
        overrides = create_overrides(seed, args.peer_minutes)
        return get_result(partial(run_baseline, spec), f"baseline:{spec}", overrides, args.out)

    def get_rampbert_result(seed: int) -> dict[str, Any]:
        overrides = create_overrides(seed, args.peer_minutes / args.factor) | parse_overrides(override_flags)
        return get_result(run_rampbert, "rampbert", overrides, args.out)

    tuning_results = {spec: get_baseline_result(spec, args.seeds[0]) for spec in args.peers}
    best_spec = min(tuning_results, key=lambda spec: tuning_results[spec]["loss"])
    baseline_results = [get_baseline_result(best_spec, seed) for seed in args.seeds]
    rampbert_results = [get_rampbert_result(seed) for seed in args.seeds]
    print(Table([*tuning_results.values(), *baseline_results[1:], *rampbert_results]))
    for name, results in [("baseline", baseline_results), ("rampbert", rampbert_results)]:
        print(f"{name}: mean loss {statistics.mean(result['loss'] for result in results):.3f}")


if __name__ == "__main__":
    main()
