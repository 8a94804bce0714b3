"""Launch the jobs of distributed_worker.py, and compare their runs."""

import json
import shutil
import socket
import subprocess
import sys

import pytest
import torch
from helpers import CHILD_ENV, ROOT, get_metric_values, read_metrics
from torch import nn

import rampbert
from rampbert.model import encoder
from rampbert.optim.lr_scheduler import OneCycleScheduler

TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
ENV = CHILD_ENV | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}


class MixingAttention(encoder.Attention):
    """Normalizes over all heads, which a rank with only some of them would get wrong."""

    def __init__(self, config, layer):
        super().__init__(config, layer)
        self.qkv = nn.Sequential(self.qkv, nn.LayerNorm(3 * config.d_model))


class CustomBlock(encoder.Block):
    def __init__(self, config, layer):
        super().__init__(config, layer)
        self.attention = MixingAttention(config, layer)
        self.gain = nn.Parameter(torch.linspace(0.5, 1.5, config.d_model))
        self.register_buffer("offset", torch.linspace(-0.1, 0.1, config.d_model), persistent=False)

    def forward(self, *args):
        return super().forward(*args) * self.gain + self.offset


class CustomBlockBERT(rampbert.BERT):
    block_class = CustomBlock


class AuxiliaryLossBERT(rampbert.BERT):
    def forward(self, labels=None, **batch):
        output = super().forward(labels=labels, **batch)
        if labels is None:
            return output
        penalty = self.embeddings.tokens(batch["input_ids"][:, :1] * 0 + 7).square().mean()
        return {"loss": output + penalty, "penalty": penalty}


class SharedWeightBERT(rampbert.BERT):
    def __init__(self, config):
        super().__init__(config)
        self.blocks[1].ffn.up.weight = self.blocks[0].ffn.up.weight


class FrozenStageBERT(rampbert.BERT):
    def __init__(self, config):
        super().__init__(config)
        nn.ModuleList([self.embeddings, *self.blocks[:-1]]).requires_grad_(False)


class RowRmsProp(torch.optim.Optimizer):
    """Keeps one value for each row of a matrix."""

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for parameter in group["params"]:
                squares = parameter.grad.square()
                squares = squares.sum(1, keepdim=True) if parameter.ndim == 2 else squares
                self.state[parameter]["sum"] = self.state[parameter].get("sum", 1e-4) + squares
                parameter.sub_(group["lr"] * parameter.grad / self.state[parameter]["sum"].sqrt())


def create_row_optimizer(model, config):
    optimizer = RowRmsProp(model.parameters(), {"lr": config.max_lr})
    return optimizer, OneCycleScheduler(optimizer, config)


def train_variant(config, variant, **options):
    """Train with the model class or the optimizer that is called `variant`, or else with the standard ones."""
    if variant == "RowRmsProp":
        options["get_optimizer_and_scheduler"] = create_row_optimizer
    return rampbert.Trainer(config, model=MODEL_CLASSES.get(variant, rampbert.BERT), **options).train()


MODEL_CLASSES = {cls.__name__: cls for cls in (CustomBlockBERT, AuxiliaryLossBERT, SharedWeightBERT, FrozenStageBERT)}


def get_loopback_flags():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return ["--master-addr=127.0.0.1", f"--master-port={probe.getsockname()[1]}"]


def launch_jobs(root, jobs, rank_count):
    """Run all `jobs` in one torchrun launch, to pay for start-up once."""
    (jobs_path := root / f"jobs-{rank_count}.json").write_text(json.dumps(jobs))
    command = [*TORCHRUN, f"--nproc-per-node={rank_count}", *get_loopback_flags()]
    command += ["--shutdown-timeout=5", ROOT / "tests/distributed_worker.py", jobs_path]
    with subprocess.Popen(command, env=ENV) as process:
        try:
            if process.wait(timeout=900):
                raise subprocess.CalledProcessError(process.returncode, command)
        finally:
            process.terminate()  # unlike SIGKILL, this lets torchrun stop its workers


def copy_run_at_step(source, step, target):
    """Copy a finished run as it was after its checkpoint of `step`."""
    later_names = [f"step-{later_step:08}" for later_step in range(step + 1, 100)]
    shutil.copytree(source, target, ignore=shutil.ignore_patterns("final", *later_names))


def read_rank_results(runs_root, name, suffix="json"):
    return [json.loads(path.read_text()) for path in sorted(runs_root.glob(f"{name}.yaml.[0-9].{suffix}"))]


def assert_runs_close(run_directory, expected_directory, model=rampbert.BERT, rel=1e-5):
    for field in ("step", "batch_size", "lr", "loss", "grad_norm", "val_loss", "val_accuracy", "test_loss"):
        assert get_metric_values(read_metrics(run_directory), field) == pytest.approx(
            get_metric_values(read_metrics(expected_directory), field), rel=rel
        ), field
    weights = (rampbert.load_model(directory, model).state_dict() for directory in (run_directory, expected_directory))
    torch.testing.assert_close(*weights, atol=rel, rtol=0)
