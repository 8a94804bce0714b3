"""Which part of a parameter a rank holds. A plain tensor is the case of no sharded axis.

Tensor parallelism splits a parameter first, and FSDP splits the result. A packed parameter (QKV, or the two halves of a
GLU) is stored with each rank's parts adjacent, as q0 k0 v0 q1 k1 v1, so its DTensor has the plain parameter's rows in
another order. `list_local_chunks` undoes that.
"""

import math
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from rampbert.utils.shard_files import Chunk


class ShardedAxis(NamedTuple):
    """The ranks of the mesh axis `name` hold consecutive ranges of the tensor's dimension `dim`."""

    name: str
    dim: int
    sizes: list[int]  # of each rank's range
    rank: int
    group: Any


def get_local_shard(tensor: Any) -> Tensor:
    """This rank's shard of a DTensor; any other tensor as it is."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def gather_full_tensor(tensor: Any) -> Tensor:
    """The unsharded tensor. For a DTensor this is a collective, which every rank must call."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def split_evenly(size: int, count: int) -> list[int]:
    """The sizes into which a DTensor divides a dimension. The last ones may be smaller, or 0."""
    largest = -(-size // count)
    return [min(largest, max(0, size - index * largest)) for index in range(count)]


def list_sharded_axes(tensor: Any) -> list[ShardedAxis]:
    """In the order in which they split `tensor`."""
    axes, shape = [], list(tensor.shape)
    for index, placement in reversed(list(enumerate(getattr(tensor, "placements", ())))):
        mesh = tensor.device_mesh
        if hasattr(placement, "dim") and mesh.size(index) > 1:
            sizes, rank = split_evenly(shape[placement.dim], mesh.size(index)), mesh.get_local_rank(index)
            axes.append(ShardedAxis(mesh.mesh_dim_names[index], placement.dim, sizes, rank, mesh.get_group(index)))
            shape[placement.dim] = sizes[rank]
    return axes


def count_shards(tensor: Tensor) -> int:
    return math.prod(len(axis.sizes) for axis in list_sharded_axes(tensor))


def get_packed_part_count(parameter: Tensor | None) -> int:
    """How many parts tensor parallelism has interleaved in the rows of `parameter`."""
    return getattr(parameter, "packed_part_count", 1)


def list_local_chunks(name: str, tensor: Tensor, packed_part_count: int = 1) -> list[Chunk]:
    """Views of this rank's shard of `tensor`, in order, each with its offsets in the plain model's tensor."""
    shard, axes, offsets = get_local_shard(tensor.detach()), list_sharded_axes(tensor), [0] * tensor.ndim
    for axis in axes:
        offsets[axis.dim] += sum(axis.sizes[: axis.rank])
    if packed_part_count == 1 or not axes:
        return [Chunk(name, tuple(offsets), shard)] if shard.numel() or not axes else []

    tensor_axis, chunks = axes[0], []
    part_rows, local_part_rows = len(tensor) // packed_part_count, tensor_axis.sizes[0] // packed_part_count
    for part in range(packed_part_count):
        start = (tensor_axis.rank * packed_part_count + part) * local_part_rows - offsets[0]  # relative to `shard`
        if len(rows := shard[max(0, start) : max(0, start + local_part_rows)]):
            plain_start = part * part_rows + tensor_axis.rank * local_part_rows + max(0, -start)
            chunks.append(Chunk(name, (plain_start, *offsets[1:]), rows))
    return chunks


def gather_to_owners(shards: Tensor, axes: list[ShardedAxis]) -> Tensor:
    """From a stack of local shards [count, ...], give each rank some complete tensors, by all-to-all on each axis."""
    for axis in reversed(axes):
        counts = split_evenly(len(shards), len(axis.sizes))
        shards = _exchange_shards(
            shards, axis, split_dim=0, split_sizes=counts, cat_dim=axis.dim + 1, cat_sizes=axis.sizes
        )
    return shards


def scatter_from_owners(owned: Tensor, axes: list[ShardedAxis], count: int) -> Tensor:
    """The inverse of `gather_to_owners`, for a stack of `count` tensors."""
    if not axes:
        return owned
    *inner_axes, axis = axes
    counts = split_evenly(count, len(axis.sizes))
    owned = scatter_from_owners(owned, inner_axes, counts[axis.rank])
    return _exchange_shards(owned, axis, split_dim=axis.dim + 1, split_sizes=axis.sizes, cat_dim=0, cat_sizes=counts)


def _exchange_shards(
    tensor: Tensor, axis: ShardedAxis, split_dim: int, split_sizes: list[int], cat_dim: int, cat_sizes: list[int]
) -> Tensor:
    """Send each rank its range of `split_dim`, and concatenate what arrives along `cat_dim`."""
    sent = tensor.split(split_sizes, split_dim)
    own_shape = sent[axis.rank].shape
    shapes = [(*own_shape[:cat_dim], size, *own_shape[cat_dim + 1 :]) for size in cat_sizes]
    sent_sizes, received_sizes = [part.numel() for part in sent], list(map(math.prod, shapes))
    buffer = tensor.new_empty(sum(received_sizes))
    dist.all_to_all_single(buffer, torch.cat([part.flatten() for part in sent]), received_sizes, sent_sizes, axis.group)
    return torch.cat(list(map(Tensor.view, buffer.split(received_sizes), shapes)), cat_dim)
