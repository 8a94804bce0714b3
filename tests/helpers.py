import itertools
import json
import os
import random
import signal
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch

import rampbert
from rampbert import BERT, BERTConfig
from rampbert.cli import main
from rampbert.metrics.logger import MetricsLogger
from rampbert.training.train_step import TrainStep
from rampbert.utils.hub import DownloadError

ROOT = Path(__file__).parent.parent
SHARED_DATA_DIRECTORY = ROOT.parent / "shared" / "data"
CHILD_ENV = os.environ | {"PYTHONPATH": str(ROOT)}
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
requires_shared_data = pytest.mark.skipif(not SHARED_DATA_DIRECTORY.is_dir(), reason="needs the shared data")
requires_gpu = pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")


def load_or_skip(load, name):
    """Return load(name), or skip the test if the download fails."""
    try:
        return load(name)
    except DownloadError:
        pytest.skip("needs the Hub")


ANIMAL_HABITATS = {
    "fox": "forest",
    "whale": "ocean",
    "camel": "desert",
    "goat": "mountain",
    "frog": "pond",
    "bee": "garden",
}


def generate_sentences(count, seed=0):
    """Yield sentences of a synthetic language, in which the animal determines the location token."""
    rng = random.Random(seed)
    for number in range(count):
        animal = rng.choice(list(ANIMAL_HABITATS))
        adjective, verb = (
            rng.choice(["old", "quick", "lazy", "small"]),
            rng.choice(["sleeps", "hides", "eats", "waits"]),
        )
        yield f"The {adjective} {animal} {verb} in the {ANIMAL_HABITATS[animal]}, {number}."


def create_small_model(arch="modern", **overrides):
    sizes = {"vocab_size": 50, "n_layers": 2, "d_model": 16, "n_heads": 2, "ffn_hidden_size": 24}
    return BERT(BERTConfig(arch=arch, **sizes | overrides))


def write_shard(path, ids, dtype="<u2"):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    np.asarray(ids, dtype).tofile(path)
    return path


def read_stored_ids(directory, split="train", dtype="<u2"):
    """Return the token IDs of all shards of a split, concatenated."""
    paths = sorted((Path(directory) / split).glob("*.bin"))
    return [token_id for path in paths for token_id in np.fromfile(path, dtype).tolist()]


def write_config_file(config, name="config.yaml"):
    Path(name).write_text(str(config), encoding="utf-8")
    return name


def get_metric_values(metrics, field="loss"):
    return [record[field] for record in metrics if field in record]


def read_metrics(directory):
    return [json.loads(line) for line in (Path(directory) / "metrics.jsonl").read_text().splitlines()]


def run_cli_json(capsys, *argv):
    """Run a command with --json, and return its parsed output."""
    capsys.readouterr()
    assert main([*map(str, argv), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def run_cli_expecting_error(capsys, *argv):
    """Run a command that must exit with status 2, and return its error line."""
    capsys.readouterr()
    assert main([*map(str, argv)]) == 2
    error_line = capsys.readouterr().err.splitlines()[-1]
    assert error_line.startswith("error: ")
    return error_line


def load_weights(directory):
    return rampbert.load_model(directory).state_dict()


def drop_timings(metrics):
    return [
        {name: value for name, value in record.items() if name not in ("tokens_per_s", "elapsed_s")}
        for record in metrics
    ]


def assert_same_run(directory, expected_directory):
    """Assert that two runs have bitwise identical weights and metrics, apart from timings."""
    torch.testing.assert_close(load_weights(directory), load_weights(expected_directory), atol=0, rtol=0)
    assert drop_timings(read_metrics(directory)) == drop_timings(read_metrics(expected_directory))


@contextmanager
def call_after_step(step_number, action):
    """Call action(logger) right after the optimizer step of `step_number`."""
    advance = MetricsLogger.advance

    def advance_and_call(logger, step, *args):
        advance(logger, step, *args)
        if step == step_number:
            action(logger)

    with patch.object(MetricsLogger, "advance", advance_and_call):
        yield


def train_until(config, step, **options):
    """Train, send SIGINT during `step`, and return the unfinished run."""
    with call_after_step(step, lambda _: os.kill(os.getpid(), signal.SIGINT)):
        run = rampbert.train(config, **options)
    assert not run.finished
    return run


@contextmanager
def patch_train_step(action, steps):
    """Call action(train_step) before each of `steps`. It may return a cleanup function, called after that step."""
    call, step_numbers = TrainStep.__call__, itertools.count(1)

    def call_with_action(train_step, *args):
        cleanup = action(train_step) if next(step_numbers) in steps else None
        metrics = call(train_step, *args)
        if callable(cleanup):
            cleanup()
        return metrics

    with patch.object(TrainStep, "__call__", call_with_action):
        yield
