"""The trainer's state, and the transfer of tensors between a checkpoint and an unsharded model.

A checkpoint needs no RNG state: sequences, masks and the dropout seed are all functions of the position in the run.
"""

import math
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from torch import Tensor

from rampbert.checkpoint.migrations import VERSION_1_TENSOR_NAMES
from rampbert.model.encoder import BERT
from rampbert.model.loading import read_weights
from rampbert.utils.shard_files import ShardReader

TRAINER_FILENAME = "trainer.safetensors"
TRAINER_SHARDS_NAME = "trainer_shards"  # the directory that replaces it in a sharded checkpoint
MAX_COPIED_ELEMENTS = 1 << 26  # of a CPU tensor; copies of XLM-R's embedding and its moments would add 2.3 GB


@dataclass
class TrainState:
    """The trainer's own state: the time spent, the best validation so far, and where a branch warms up from."""

    elapsed_seconds: float = 0.0  # over all starts, and the same on every rank
    best_step: int | None = None
    best_val_loss: float | None = None
    validations_since_best: int = 0
    branch_warmup: list[float] | None = None  # a branch's initial budget fraction, and its parent's lr / max_lr

    def record_validation(self, step: int, loss: float) -> None:
        self.validations_since_best += 1
        if loss < (math.inf if self.best_val_loss is None else self.best_val_loss):
            self.best_step, self.best_val_loss, self.validations_since_best = step, loss, 0

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


def is_saved_in_place(tensor: Tensor) -> bool:
    """Whether `copy_to_host` may return the tensor's own memory, so that training must wait until it is written."""
    return tensor.is_cpu and tensor.numel() > MAX_COPIED_ELEMENTS


def copy_to_host(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=not is_saved_in_place(tensor)).contiguous()


def restore_weights(model: BERT, directory: Path, allow_missing: bool = False) -> None:
    model.load_state_dict(read_weights(directory, model, allow_missing))


def read_trainer_tensors(checkpoint: Path) -> dict[str, Tensor]:
    """What `TrainStep.state_dict` returned, unsharded."""
    if (checkpoint / TRAINER_SHARDS_NAME).is_dir():
        return ShardReader(checkpoint / TRAINER_SHARDS_NAME).read_whole()
    tensors = load_file(checkpoint / TRAINER_FILENAME)
    return {VERSION_1_TENSOR_NAMES.get(name, name): tensor for name, tensor in tensors.items()}
