"""Run this rank's pipeline stage under the 1F1B schedule of `torch.distributed.pipelining`.

A torch schedule has a fixed number and shape of micro-batches, which here are a step's passes. So one is built for each
count and shape, and a step calls as many as it needs. They do not scale the gradients, which accumulate as sums.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import lru_cache
from itertools import batched, groupby
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe

from rampbert.data.masking import Batch
from rampbert.distributed.context import DistributedContext
from rampbert.distributed.pipeline_stages import RemoteModule
from rampbert.model.encoder import BERT

MAX_PASSES_PER_STAGE = 32  # in one call of a schedule, in which the stages then idle for under 3% of the time
CACHED_SCHEDULE_COUNT = 8


class Pipeline(nn.Module):
    """Call it on every stage for the logits of a batch, which only the last stage gets; or use `forward_backward`.

    `model` has been through `remove_other_stages`, and `parallel_model` is it or its DDP wrapper.
    """

    def __init__(
        self,
        model: BERT,
        parallel_model: nn.Module,
        distributed: DistributedContext,
        autocast: Callable[[], AbstractContextManager[Any]],
    ) -> None:
        super().__init__()
        self.model, self.parallel_model, self.distributed, self.autocast = model, parallel_model, distributed, autocast
        layers = [layer for layer, block in enumerate(model.blocks) if not isinstance(block, RemoteModule)]
        self.first_layer, self.last_layer, self.is_last = layers[0], layers[-1], layers[-1] == len(model.blocks) - 1
        with autocast():
            self.hidden_dtype = torch.bfloat16 if model.uses_bf16_residual(distributed.device) else torch.float32
        self.outputs: list[Tensor] = []  # of the last stage's passes, during a call
        self.get_schedule = lru_cache(CACHED_SCHEDULE_COUNT)(self._create_schedule)
        vars(model)["forward"] = self._run_stage

    def group_passes(self, passes: list[Batch], is_first_separate: bool) -> list[Batch]:
        """Stack consecutive passes of one shape, as [passes, sequences, ...]. Each stack is one call of a schedule."""
        limit = MAX_PASSES_PER_STAGE * self.distributed.layout.pipeline_size
        groups: list[tuple[Batch, ...]] = [(batch,) for batch in passes[:is_first_separate]]
        for _, same_shape in groupby(passes[is_first_separate:], lambda batch: {k: v.shape for k, v in batch.items()}):
            groups += batched(same_shape, limit)
        return [{name: torch.stack([batch[name] for batch in group]) for name in group[0]} for group in groups]

    def forward_backward(self, loss_weight: Tensor, **passes: Tensor) -> Tensor:
        """Accumulate the gradient of `loss_weight` times the summed loss of a stack of passes.

        Returns the masked-token count and the summed loss where `reports_loss` is true, and zeros elsewhere.
        """
        self.loss_weight, labels = loss_weight, passes["labels"]
        # A schedule all-reduces DDP's gradients at its end. To postpone that, it gets the model without the wrapper.
        is_synchronized = getattr(self.parallel_model, "require_backward_grad_sync", True)
        # The first call of a schedule sets FSDP's gradients to None, so those of earlier calls are added afterwards.
        parameters = self.model.parameters() if self.distributed.layout.uses_fully_shard else ()
        earlier_gradients = {parameter: parameter.grad for parameter in parameters if parameter.grad is not None}
        for parameter in earlier_gradients:
            parameter.grad = None
        loss_sums = self._run_schedule(passes, has_backward=True, is_synchronized=is_synchronized)
        for parameter, gradient in earlier_gradients.items():
            parameter.grad = gradient if parameter.grad is None else gradient.add_(parameter.grad)
        if not self.distributed.reports_loss:
            return loss_weight.new_zeros(2)
        return torch.stack([(labels >= 0).sum(), torch.stack(loss_sums).sum()])

    def forward(self, **batch: Tensor) -> Tensor | None:
        logits = self._run_schedule({name: tensor[None] for name, tensor in batch.items()}, has_backward=False)
        return logits[0] if self.is_last else None

    def _run_schedule(self, passes: Batch, has_backward: bool, is_synchronized: bool = False) -> list[Tensor]:
        schedule = self.get_schedule(passes["input_ids"].shape, has_backward, is_synchronized)
        batch = {name: tensor.flatten(0, 1) for name, tensor in passes.items()}  # the schedule splits it again
        arguments = [batch["input_ids"]] if self.first_layer == 0 else []
        schedule.step(*arguments, target=batch.get("labels") if self.is_last else None, return_outputs=False, **batch)
        outputs, self.outputs = self.outputs, []
        return outputs

    def _create_schedule(self, shape: torch.Size, has_backward: bool, is_synchronized: bool) -> Any:
        distributed, layout = self.distributed, self.distributed.layout
        pass_count, sequence_count, seq_len = shape
        hidden_shape = sequence_count, seq_len // (layout.tensor_size if layout.sequence_parallel else 1)
        # With these examples, the stage needs no trial pass to find the shapes that it sends and receives.
        hidden = torch.empty(*hidden_shape, self.model.config.d_model, dtype=self.hidden_dtype, device="meta")
        input_ids = torch.empty(sequence_count, seq_len, dtype=torch.int64, device="meta")
        stage = PipelineStage(
            self.parallel_model if is_synchronized else self.model,
            distributed.pipeline_rank,
            layout.pipeline_size,
            distributed.device,
            input_args=input_ids if self.first_layer == 0 else hidden.requires_grad_(has_backward),
            output_args=(torch.empty((), device="meta") if self.is_last else hidden).requires_grad_(has_backward),
            group=distributed.mesh.get_group("pipeline"),
        )
        # 1F1B needs a pass for each stage. With fewer, its order would be that of GPipe anyway.
        schedule_class = Schedule1F1B if pass_count >= layout.pipeline_size else ScheduleGPipe
        loss_function = (lambda loss_sum, _: loss_sum * self.loss_weight) if has_backward else None
        return schedule_class(stage, pass_count, loss_function, scale_grads=False)

    def _run_stage(self, received: Tensor, **batch: Tensor) -> Tensor:
        """The model's forward method: from the previous stage's hidden states to this one's, or to the summed loss."""
        model, hidden_states = self.model, []
        with ExitStack() as exit_stack, self.autocast():
            if self.first_layer > 0:
                # NaN, so that an edited `encode` cannot silently use embeddings that this stage lacks.
                missing = received.new_full((), torch.nan).expand_as(received)
                for placeholder, tensor in [
                    (model.embeddings, missing),
                    (model.blocks[self.first_layer - 1], received),
                ]:
                    vars(placeholder)["output"] = tensor
                    exit_stack.callback(vars(placeholder).pop, "output")
            if not self.is_last:
                with model.blocks[self.last_layer].register_forward_hook(lambda *args: hidden_states.append(args[-1])):
                    model.encode(**{name: tensor for name, tensor in batch.items() if name != "labels"})
                return hidden_states[0].to(self.hidden_dtype).contiguous()
            output = BERT.forward(model, **batch)
        if "labels" not in batch:
            self.outputs.append(output)
            return output.new_zeros((), dtype=torch.float32)
        loss_sum = output.float() * (batch["labels"] >= 0).sum()
        self.outputs.append(loss_sum.detach())
        return loss_sum
