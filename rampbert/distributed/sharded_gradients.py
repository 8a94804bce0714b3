"""The gradient reductions that tensor and pipeline parallelism need besides DDP's or FSDP's, and the gradient norm."""

from collections import defaultdict
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from rampbert.distributed.context import DistributedContext
from rampbert.distributed.pipeline_stages import TIED_PARAMETER_NAME
from rampbert.distributed.shards import count_shards, get_local_shard, list_sharded_axes
from rampbert.kernels.dispatch import FusedModule
from rampbert.model.encoder import BERT


class ShardedGradients:
    """The gradients of this rank's part of `model`."""

    def __init__(self, model: BERT, distributed: DistributedContext) -> None:
        self.distributed, layout = distributed, distributed.layout
        parameters = dict(model.named_parameters())
        is_tied = layout.pipeline_size > 1 and TIED_PARAMETER_NAME in parameters
        self.tied_parameters = [parameters[TIED_PARAMETER_NAME]] if is_tied else []
        self.replicated_parameters = [
            parameter
            for parameter in parameters.values()
            if layout.tensor_size > 1 and all(axis.name != "tensor" for axis in list_sharded_axes(parameter))
        ]
        # Under sequence parallelism each rank's norms see other positions, so their gradients are terms of a sum.
        split_blocks: list[Any] = list(model.blocks)[:-1] if layout.sequence_parallel else []
        norms = [module for block in split_blocks for module in block.children() if not isinstance(module, FusedModule)]
        self.summed_parameters = [parameter for norm in norms for parameter in norm.parameters()]

        self.by_replica_count: dict[int, list[nn.Parameter]] = defaultdict(list)
        for name, parameter in parameters.items():
            stage_count = 2 if is_tied and name == TIED_PARAMETER_NAME else 1
            replica_count = stage_count * layout.data_size * layout.tensor_size // count_shards(parameter)
            self.by_replica_count[replica_count].append(parameter)

    def reduce_and_compute_squared_norm(self, is_final: bool) -> Tensor:
        """This rank's term of the squared gradient norm. Call it after the data-parallel reduction.

        Unless `is_final`, each sum is then divided among its ranks, so that the next reduction counts it once.
        """
        self._reduce_gradients()
        total = torch.zeros((), device=self.distributed.device)
        for replica_count, parameters in self.by_replica_count.items():
            total += torch.nn.utils.get_total_norm(_get_gradients(parameters), foreach=True) ** 2 / replica_count
        if not is_final:
            self._scale_gradients(self.summed_parameters, 1 / self.distributed.layout.tensor_size)
            self._scale_gradients(self.tied_parameters, 1 / 2)
        return total

    def _reduce_gradients(self) -> None:
        """Give every copy of a parameter its complete gradient.

        Replicated gradients should be equal already. They are averaged, since a GPU's unordered sums would otherwise
        let the copies drift apart.
        """
        if gradients := _get_gradients(self.replicated_parameters):
            self._scale_gradients(self.summed_parameters, self.distributed.layout.tensor_size)
            flat = torch.cat([gradient.flatten() for gradient in gradients])
            dist.all_reduce(flat, group=self.distributed.mesh.get_group("tensor"))
            means = flat.div_(self.distributed.layout.tensor_size).split([g.numel() for g in gradients])
            torch._foreach_copy_(gradients, list(map(Tensor.view_as, means, gradients)))
        for gradient in _get_gradients(self.tied_parameters):
            dist.all_reduce(gradient, group=self.distributed.tied_embedding_group)

    def _scale_gradients(self, parameters: list[nn.Parameter], factor: float) -> None:
        if gradients := _get_gradients(parameters):
            torch._foreach_mul_(gradients, factor)


def _get_gradients(parameters: list[nn.Parameter]) -> list[Tensor]:
    return [get_local_shard(parameter.grad) for parameter in parameters if parameter.grad is not None]
