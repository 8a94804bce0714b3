"""Apply pipeline and tensor parallelism, activation checkpointing, compilation and data parallelism, from outside."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from rampbert.distributed.context import DistributedContext
from rampbert.distributed.meta_device import allocate_parameters
from rampbert.distributed.pipeline_stages import RemoteModule, check_model_can_be_split, remove_other_stages
from rampbert.model.encoder import BERT

COMPILER_OPTIONS: dict[str, Any] = {
    "cpp.enable_floating_point_contract_flag": "fast",  # use a CPU's fused multiply-add
    "cpp.vec_isa_ok": True,  # skips several seconds of test builds for vector instructions that the CPU reports
}
# Each new shape in a notebook adds graphs, and past the default limit of 8 torch stops compiling.
RECOMPILE_LIMITS = {"recompile_limit": 1024, "accumulated_recompile_limit": 1024}


@contextmanager
def parallelize_model(
    model: BERT,
    distributed: DistributedContext,
    compiled: bool,
    recompute: bool = False,
    reduce_gradients: bool = True,
    stages: list[range] | None = None,
    load_weights: Callable[[BERT], None] = lambda _: None,
) -> Iterator[nn.Module]:
    """Yield the module to train. Afterwards `model` is plain again, unless the layout has sharded it.

    Args:
        reduce_gradients: false if the caller averages them over the data-parallel ranks.
        stages: the layers of each pipeline stage. None: one stage.
        load_weights: fills a sharded model's parameters, which may start on the meta device, once they are allocated.
    """
    layout, stages = distributed.layout, stages or [range(len(model.blocks))]
    layers, tensor_plan = stages[distributed.pipeline_rank], None
    if layout.tensor_size > 1:
        from rampbert.distributed.tensor_parallel import TensorParallelPlan  # DTensor takes a second to import

        tensor_plan = TensorParallelPlan(model, layout.sequence_parallel)
    if layout.pipeline_size > 1:
        check_model_can_be_split(model, stages)
        remove_other_stages(model, layers)
    if tensor_plan:
        tensor_plan.apply(distributed.mesh["tensor"], layers)

    with ExitStack() as exit_stack:
        _compile_and_checkpoint(model, exit_stack, compiled, recompute)
        if compiled and distributed.mesh:  # do not split a block's graph at DDP's buckets; this has no public setting
            exit_stack.enter_context(torch._dynamo.config.patch(optimize_ddp=False))
        if layout.uses_fully_shard:
            _apply_fsdp(model, distributed, layers)
        if layout.is_sharded:
            allocate_parameters(model, distributed.device)
            if tensor_plan:
                tensor_plan.mark_packed_parameters(layers)
            load_weights(model)
        is_frozen_stage = layout.pipeline_size > 1 and not any(p.requires_grad for p in model.parameters())
        if layout.data_size > 1 and reduce_gradients and not (layout.uses_fully_shard or is_frozen_stage):
            group = distributed.mesh.get_group("data")
            yield DistributedDataParallel(model, process_group=group, gradient_as_bucket_view=True)
        else:
            yield model


def set_gradient_sync(model: Any, enabled: bool) -> None:
    """Set whether the next backward pass averages the gradients over the data-parallel ranks."""
    if isinstance(model, DistributedDataParallel):
        model.require_backward_grad_sync = enabled
    elif hasattr(model, "set_requires_gradient_sync"):
        model.set_requires_gradient_sync(enabled)


def reshard_parameters(model: nn.Module) -> None:
    """Free the parameters that FSDP gathered for a forward pass that had no backward pass."""
    for module in model.modules():
        if hasattr(module, "set_requires_gradient_sync"):
            module.reshard()  # type: ignore[operator]


def _compile_and_checkpoint(model: BERT, exit_stack: ExitStack, compiled: bool, recompute: bool) -> None:
    if compiled:
        exit_stack.enter_context(torch.compiler.config.patch(RECOMPILE_LIMITS))  # type: ignore[attr-defined]
    # Compiled module by module: equal blocks share one graph, so depth adds no compile time. The embeddings stay
    # uncompiled, because their compiled gradient uses atomic adds, whose order varies from run to run.
    for module in [module for module in [*model.blocks, model.head] if not isinstance(module, RemoteModule)]:
        forward = module.forward
        if compiled:
            forward = torch.compile(forward, dynamic=False, options=COMPILER_OPTIONS)
        if recompute and module is not model.head:
            forward = partial(checkpoint, forward, use_reentrant=False)
        vars(module)["forward"] = forward
        exit_stack.callback(delattr, module, "forward")


def _apply_fsdp(model: BERT, distributed: DistributedContext, layers: range) -> None:
    from torch.distributed.fsdp import fully_shard

    layout = distributed.layout
    mesh = distributed.mesh["data"] if layout.fsdp else distributed.mesh["data", "shard"]
    # A pipeline would otherwise gather the weights again for every pass.
    reshard_after_forward = None if layout.pipeline_size == 1 else False
    for module in [*(model.blocks[layer] for layer in layers), model]:
        fully_shard(module, mesh=mesh, reshard_after_forward=reshard_after_forward)
