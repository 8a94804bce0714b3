"""Transfer tensors between a sharded model and the disk. No rank holds more than its own part, and none communicates.

A key is a name of the model's `state_dict`, or one of `TrainStep.state_dict`. Chunks are stored at their offsets in the
plain model's tensors, so any layout reads what any other wrote.
"""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from rampbert.checkpoint.state import TRAINER_SHARDS_NAME, copy_to_host, read_trainer_tensors
from rampbert.distributed.context import DistributedContext
from rampbert.distributed.pipeline_stages import TIED_PARAMETER_NAME
from rampbert.distributed.shards import gather_full_tensor, get_packed_part_count, list_local_chunks, list_sharded_axes
from rampbert.model.encoder import BERT
from rampbert.model.loading import WEIGHT_SHARDS_NAME, check_weight_shape, read_weights
from rampbert.utils.errors import UserError
from rampbert.utils.shard_files import Chunk, ShardReader


def copy_owned_chunks(tensors: dict[str, Any], model: nn.Module, distributed: DistributedContext) -> list[Chunk]:
    """CPU copies of the chunks that this rank writes. Of a replicated chunk, only the first copy is written."""
    parameters, chunks = _get_parameters(model), []
    for key, tensor in tensors.items():
        name = _get_tensor_name(key)
        parameter = parameters.get(name or "")
        if hasattr(tensor, "placements") and (placements := _get_placements(tensor, parameter)):
            tensor = tensor.redistribute(placements=placements)
        elif tensor.ndim and hasattr(tensor, "placements") and get_packed_part_count(parameter) > 1:
            raise UserError(f"cannot save {key} with run.tensor_parallel_size: its shape must broadcast to {name}'s")
        else:  # it is loaded unsharded
            tensor = gather_full_tensor(tensor)
        replica_ranks = {"data": distributed.data_parallel_rank, "tensor": distributed.tensor_rank}
        replica_ranks |= {axis.name: 0 for axis in list_sharded_axes(tensor)}
        replica_ranks["pipeline"] = distributed.pipeline_rank if name in (None, TIED_PARAMETER_NAME) else 0
        if not any(replica_ranks.values()):
            chunks += list_local_chunks(key, tensor, get_packed_part_count(parameter))
    return [chunk._replace(tensor=copy_to_host(chunk.tensor)) for chunk in chunks]


@torch.no_grad()
def restore_weight_shards(model: BERT, directory: Path) -> None:
    """Load this rank's part of the weights in `directory`, which may be sharded or not."""
    state, parameters = model.state_dict(), _get_parameters(model)
    chunks = [
        chunk
        for name, tensor in state.items()
        for chunk in list_local_chunks(name, tensor, get_packed_part_count(parameters.get(name)))
    ]
    if (directory / WEIGHT_SHARDS_NAME).is_dir():
        reader = ShardReader(directory / WEIGHT_SHARDS_NAME)
        for name, tensor in state.items():
            check_weight_shape(directory, name, reader.templates.get(name), tensor)
        reader.read_into(chunks)
    else:
        _copy_regions(read_weights(directory, model), chunks)
    model.load_state_dict(state)  # for a module whose `state_dict` returns copies


def read_trainer_shards(checkpoint: Path, model: nn.Module, distributed: DistributedContext) -> dict[str, Tensor]:
    """`read_trainer_tensors` for this rank's parameters, with each one's optimizer state sharded as it is."""
    reader = ShardReader(checkpoint / TRAINER_SHARDS_NAME) if (checkpoint / TRAINER_SHARDS_NAME).is_dir() else None
    stored = reader.templates if reader else read_trainer_tensors(checkpoint)  # memory-mapped
    parameters, tensors, chunks = _get_parameters(model), {}, []
    all_names = {name for names in distributed.run_on_all_ranks(lambda: list(parameters)) for name in names}
    for key, template in stored.items():
        name = _get_tensor_name(key)
        if name and name not in all_names:
            raise UserError(f"the checkpoint has optimizer state for {name}, which this model lacks")
        if name in parameters or not name:
            tensors[key] = _allocate_state(template, parameter := parameters.get(name or ""))
            chunks += list_local_chunks(key, tensors[key], get_packed_part_count(parameter))
    if reader:
        reader.read_into(chunks)
    else:
        _copy_regions(stored, chunks)
    return tensors


def _get_placements(tensor: Tensor, parameter: Any) -> list[Any]:
    """Those of a sharded `parameter`, for a tensor that broadcasts to it, such as one value a row. Otherwise none."""
    if not hasattr(parameter, "placements") or tensor.ndim != parameter.ndim:
        return []
    from torch.distributed.tensor import Replicate

    reduced_dims = {dim for dim in range(tensor.ndim) if tensor.size(dim) != parameter.size(dim)}
    if any(tensor.size(dim) > 1 for dim in reduced_dims):
        return []
    return [Replicate() if getattr(p, "dim", None) in reduced_dims else p for p in parameter.placements]


def _allocate_state(template: Tensor, parameter: Any) -> Tensor:
    if not (placements := _get_placements(template, parameter)):
        is_like_parameter = parameter is not None and parameter.shape == template.shape
        return torch.empty_like(template, device=parameter.device if is_like_parameter else "cpu")
    from torch.distributed.tensor import DTensor

    sizes = zip(template.shape, parameter.shape, parameter.to_local().shape, strict=True)
    local_shape = [local_size if size == full_size else 1 for size, full_size, local_size in sizes]
    shard = torch.empty(local_shape, dtype=template.dtype, device=parameter.device)
    return DTensor.from_local(shard, parameter.device_mesh, placements, shape=template.shape, stride=template.stride())


def _get_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    return dict(model.named_parameters(remove_duplicate=False))


def _get_tensor_name(key: str) -> str | None:
    """The name of the model's tensor that `key` belongs to; None for the state that all ranks share."""
    component, _, rest = key.partition("/")
    return key if not rest else rest.partition("/")[0] if component == "optimizer" else None


def _copy_regions(tensors: dict[str, Tensor], chunks: list[Chunk]) -> None:
    for chunk in chunks:
        chunk.tensor.copy_(tensors[chunk.name][chunk.region])
