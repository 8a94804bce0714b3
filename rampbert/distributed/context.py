"""The processes of a run, their device mesh, and the collectives that they use to agree."""

import atexit
import gc
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from rampbert.config import RunConfig
from rampbert.config.schema import get_world_size
from rampbert.distributed.layout import ParallelLayout
from rampbert.utils.device import resolve_device
from rampbert.utils.errors import UserError

DATA_PREPARATION_TIMEOUT = timedelta(days=2)  # a rank that dies is still detected at once, by its closed socket


@dataclass
class DistributedContext:
    """This process's rank among all of a run's processes. The default is a single process."""

    rank: int = 0
    layout: ParallelLayout = field(default_factory=ParallelLayout)
    device: torch.device = torch.device("cpu")
    mesh: Any = None  # a DeviceMesh with the axes "pipeline", "data" and "tensor", of those with several ranks
    tied_embedding_group: Any = None  # of the first and the last pipeline stage
    # These are gloo groups, so that a decision on the host never waits for the GPU.
    control_group: Any = None
    data_preparation_group: Any = None
    checkpoint_group: Any = None  # for the thread that writes checkpoints

    @property
    def world_size(self) -> int:
        return self.layout.world_size

    @property
    def data_parallel_size(self) -> int:
        return self.layout.data_size

    @property
    def data_parallel_rank(self) -> int:
        return self.rank // self.layout.tensor_size % self.layout.data_size

    @property
    def tensor_rank(self) -> int:
        return self.rank % self.layout.tensor_size

    @property
    def pipeline_rank(self) -> int:
        return self.rank // (self.layout.tensor_size * self.layout.data_size)

    @property
    def rng_rank(self) -> int:
        """Selects dropout's random stream. Tensor-parallel ranks share one, so replicated activations stay equal."""
        return self.rank // self.layout.tensor_size

    @property
    def reports_loss(self) -> bool:
        """True on one of the ranks that share a batch, so that a sum over all ranks counts each sequence once."""
        return self.tensor_rank == 0 and self.pipeline_rank == self.layout.pipeline_size - 1

    def all_reduce(self, tensor: Tensor, operation: Any = dist.ReduceOp.SUM) -> Tensor:
        """Reduce `tensor` in place over all ranks, on its device."""
        if self.mesh:
            dist.all_reduce(tensor, operation)
        return tensor

    def all_reduce_max(self, *values: float) -> list[float]:
        """The maximum of each value over all ranks, on the host."""
        if not self.mesh:
            return list(values)
        tensor = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(tensor, dist.ReduceOp.MAX, self.control_group)
        return tensor.tolist()

    def run_on_rank_zero[T](self, function: Callable[[], T], prepares_data: bool = False) -> T:
        """Call `function` on rank 0. Every rank gets its result or its error, within torch's default timeout."""
        if not self.mesh:
            return function()
        outcomes = [_capture_outcome(function) if self.rank == 0 else None]
        dist.broadcast_object_list(outcomes, 0, self.data_preparation_group if prepares_data else self.control_group)
        return _unwrap_outcome(outcomes[0])

    def run_on_all_ranks[T](self, function: Callable[[], T]) -> list[T]:
        """Call `function` on every rank. Each gets all the results, or the first error."""
        if not self.mesh:
            return [function()]
        outcomes: list[Any] = [None] * self.world_size
        dist.all_gather_object(outcomes, _capture_outcome(function), self.control_group)
        return list(map(_unwrap_outcome, outcomes))

    def close(self) -> None:
        """Stop gloo's threads while Python still runs: one that frees a tensor later would abort the process."""
        self.mesh = self.tied_embedding_group = None
        self.control_group = self.data_preparation_group = self.checkpoint_group = None
        gc.collect()
        if dist.is_initialized():
            dist.destroy_process_group()


def init_distributed(config: RunConfig) -> DistributedContext:
    """Under torchrun, join the other processes, in the layout that `config` sets."""
    world_size = dist.get_world_size() if dist.is_initialized() else get_world_size()
    return _create_context(resolve_device(config.device), ParallelLayout.from_config(config, world_size))


@cache  # so that a script may start many runs
def _create_context(device: torch.device, layout: ParallelLayout) -> DistributedContext:
    if layout.world_size == 1:
        return DistributedContext(device=device)
    if not dist.is_initialized():
        if device.type == "cuda":
            torch.cuda.set_device(device)
        store, rank, world_size = next(dist.rendezvous("env://"))
        store = dist.PrefixStore(_negotiate_store_prefix(store, rank, world_size), store)
        backend = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=store, rank=rank, world_size=world_size)
    context = DistributedContext(dist.get_rank(), layout, device, create_mesh(device, layout))
    context.tied_embedding_group = create_tied_embedding_group(layout)
    create_host_group = partial(dist.new_group, backend="fake" if dist.get_backend() == "fake" else "gloo")
    context.control_group, context.checkpoint_group = create_host_group(), create_host_group()
    context.data_preparation_group = create_host_group(timeout=DATA_PREPARATION_TIMEOUT)
    atexit.register(context.close)
    return context


def create_mesh(device: torch.device, layout: ParallelLayout) -> DeviceMesh:
    sizes = {"pipeline": layout.pipeline_size, "data": layout.data_size, "shard": 1, "tensor": layout.tensor_size}
    needs_shard_axis = layout.uses_fully_shard and not layout.fsdp
    sizes = {name: size for name, size in sizes.items() if size > 1 or (name == "shard" and needs_shard_axis)}
    return init_device_mesh(device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def create_tied_embedding_group(layout: ParallelLayout) -> Any:
    if layout.pipeline_size == 1:
        return None
    stage_size = layout.data_size * layout.tensor_size
    pairs = [[rank, layout.world_size - stage_size + rank] for rank in range(stage_size)]
    return dist.new_subgroups_by_enumeration(pairs)[0]


def _capture_outcome(function: Callable[[], Any]) -> tuple[Any, UserError | None]:
    try:
        return function(), None
    except (UserError, OSError) as error:
        return None, error if isinstance(error, UserError) else UserError(str(error))


def _unwrap_outcome(outcome: Any) -> Any:
    result, error = outcome
    if error:
        raise error
    return result


def _negotiate_store_prefix(store: dist.Store, rank: int, world_size: int) -> str:
    """torchrun keeps its store across restarts, so new workers would read the addresses of dead ones and hang.

    Its restart count can differ between nodes, so it cannot be the prefix. Rank 0 generates a UUID, and answers each
    rank's request for it until that rank acknowledges.
    """
    prefix = uuid.uuid4().hex
    if rank > 0:
        request_id = prefix
        store.set(f"request/{rank}", request_id)
        prefix = store.get(f"response/{request_id}").decode()
        store.set(f"{prefix}/acknowledged/{rank}", "")
    for other_rank in range(1, world_size) if rank == 0 else ():
        while not store.check([f"{prefix}/acknowledged/{other_rank}"]):
            store.set(f"response/{store.get(f'request/{other_rank}').decode()}", prefix)
            time.sleep(0.01)
    return prefix
