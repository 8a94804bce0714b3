"""How a run's ranks divide among the parallel axes, and which combinations work."""

from dataclasses import dataclass
from typing import Self

from rampbert.config import Config, RunConfig
from rampbert.model.encoder import BERTConfig
from rampbert.utils.errors import UserError


@dataclass(frozen=True)
class ParallelLayout:
    """The number of ranks on each axis. Ranks are numbered with the tensor axis fastest, so it stays within a node."""

    pipeline_size: int = 1
    data_size: int = 1
    tensor_size: int = 1
    sequence_parallel: bool = False
    fsdp: bool = False

    @classmethod
    def from_config(cls, config: RunConfig, world_size: int) -> Self:
        pipeline_size, tensor_size = config.pipeline_parallel_size, config.tensor_parallel_size
        data_size, remainder = divmod(world_size, config.model_parallel_size)
        if remainder:
            raise UserError(
                f"run.tensor_parallel_size ({tensor_size}) × run.pipeline_parallel_size ({pipeline_size}) must divide "
                f"the number of ranks ({world_size}); change them, or start a multiple of "
                f"{config.model_parallel_size} ranks with torchrun"
            )
        if config.sequence_parallel and tensor_size == 1:
            raise UserError("run.sequence_parallel needs a run.tensor_parallel_size above 1; change one of them")
        fsdp = config.parallel == "fsdp" and data_size > 1
        return cls(pipeline_size, data_size, tensor_size, config.sequence_parallel, fsdp)

    @property
    def world_size(self) -> int:
        return self.pipeline_size * self.data_size * self.tensor_size

    @property
    def is_sharded(self) -> bool:
        """Whether a rank holds only part of the weights."""
        return self.fsdp or self.tensor_size > 1 or self.pipeline_size > 1

    @property
    def uses_fully_shard(self) -> bool:
        """DDP cannot hold DTensors, so under tensor parallelism FSDP replicates instead, with one shard."""
        return self.fsdp or (self.tensor_size > 1 and self.data_size > 1)

    def __str__(self) -> str:
        sizes = {
            "tensor and sequence" if self.sequence_parallel else "tensor": self.tensor_size,
            "pipeline": self.pipeline_size,
            "FSDP" if self.fsdp else "DDP": self.data_size,
        }
        return " × ".join(f"{name} {size}" for name, size in sizes.items() if size > 1) or "one process"


def check_layout_options(layout: ParallelLayout, config: Config) -> None:
    """Reject the options that cannot work in `layout`."""
    check_sequence_length(layout, config.train.seq_len, "train.seq_len")
    if config.train.eight_bit and config.run.parallel == "fsdp":
        raise UserError("train.eight_bit cannot be sharded; use run.parallel=ddp")
    is_fp8 = config.run.precision == "fp8"
    conflicts = {
        ("run.precision=fp8", "run.pipeline_parallel_size"): is_fp8 and layout.pipeline_size > 1,
        ("run.precision=fp8", "run.tensor_parallel_size"): is_fp8 and layout.tensor_size > 1,
        ("train.eight_bit", "run.tensor_parallel_size"): config.train.eight_bit and layout.tensor_size > 1,
        ("train.quantization", "run.tensor_parallel_size"): config.train.quantization and layout.tensor_size > 1,
    }
    for (option, key), is_conflict in conflicts.items():
        if is_conflict:
            raise UserError(f"{option} does not work with a {key} above 1; change one of them")


def check_sequence_length(layout: ParallelLayout, length: int, name: str) -> None:
    if layout.sequence_parallel and length % layout.tensor_size:
        raise UserError(
            f"with run.sequence_parallel, run.tensor_parallel_size ({layout.tensor_size}) must divide {name} ({length})"
        )


def check_layout_divides_model(layout: ParallelLayout, model: BERTConfig) -> None:
    for key, size in {"model.n_heads": model.n_heads, "model.ffn_hidden_size": model.ffn_size}.items():
        if size % layout.tensor_size:
            raise UserError(f"run.tensor_parallel_size ({layout.tensor_size}) must divide {key} ({size})")
    if layout.pipeline_size > model.n_layers:
        raise UserError(
            f"run.pipeline_parallel_size ({layout.pipeline_size}) must be at most model.n_layers ({model.n_layers})"
        )
