"""Data parallelism for passes that a CUDA graph replays. DDP cannot serve them: it reduces from autograd hooks.

Each gradient's accumulation records a CUDA event, which a replay records too. After a step's last pass is launched, a
second stream averages one block's gradients at a time, as soon as their events complete. So the all-reduce overlaps
that backward pass, and the graph itself holds no collective.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from rampbert.distributed.context import DistributedContext
from rampbert.model.encoder import BERT
from rampbert.utils.errors import UserError


class GradientReducer:
    """Averages the gradients of `model` over the ranks. `replicate_model` creates it."""

    def __init__(self, model: BERT, distributed: DistributedContext) -> None:
        self.distributed, self.stream = distributed, torch.cuda.Stream()
        self.events: dict[nn.Parameter, Any] = {}
        # In the order of the backward pass. The embeddings are last, and a shared parameter is with its first block.
        remaining = {parameter: name for name, parameter in model.named_parameters()}
        block_buckets = [{p: remaining.pop(p) for p in block.parameters() if p in remaining} for block in model.blocks]
        self.buckets = [*reversed(block_buckets), remaining]

    def record_event(self, parameter: nn.Parameter) -> None:
        self.events[parameter].record()

    def all_reduce(self) -> None:
        """Call it after launching a step's last backward pass. The host does not wait."""
        compute_stream = torch.cuda.current_stream()
        with torch.cuda.stream(self.stream):
            for bucket in self.buckets:
                gradients = []
                for parameter in (parameter for parameter in bucket if parameter.requires_grad):
                    if parameter.grad is None:
                        raise UserError(f"{bucket[parameter]} has no gradient; use it in the loss, or freeze it")
                    if parameter in self.events:
                        self.stream.wait_event(self.events[parameter])
                    else:  # it was frozen at the start
                        self.stream.wait_stream(compute_stream)
                    gradients.append(parameter.grad.view(-1))
                if gradients:
                    mean = self.distributed.all_reduce(torch.cat(gradients)).div_(self.distributed.data_parallel_size)
                    torch._foreach_copy_(gradients, mean.split([len(gradient) for gradient in gradients]))
        compute_stream.wait_stream(self.stream)


@contextmanager
def replicate_model(model: BERT, distributed: DistributedContext) -> Iterator[GradientReducer]:
    """Give every rank the first one's weights, and hook the parameters until the context exits."""
    for tensor in model.state_dict().values():
        torch.distributed.broadcast(tensor, group=distributed.mesh.get_group("data"), group_src=0)
    reducer = GradientReducer(model, distributed)
    with ExitStack() as exit_stack:
        for parameter in (parameter for parameter in model.parameters() if parameter.requires_grad):
            reducer.events[parameter] = torch.cuda.Event(external=True)  # visible outside a graph that records it
            exit_stack.enter_context(parameter.register_post_accumulate_grad_hook(reducer.record_event))
        yield reducer
