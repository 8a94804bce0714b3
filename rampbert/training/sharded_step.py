"""What a step does differently when each rank holds only part of the model."""

from collections.abc import Iterable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor.experimental import implicit_replication

from rampbert.data.masking import Batch
from rampbert.distributed.layout import check_sequence_length
from rampbert.distributed.pipeline_parallel import Pipeline
from rampbert.distributed.sharded_gradients import ShardedGradients
from rampbert.training.forward_sizes import select_pipeline_sizes, split_into_passes
from rampbert.training.train_step import TrainStep


class ShardedTrainStep(TrainStep):
    """The step under FSDP or tensor parallelism."""

    is_sharded = True

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.distributed, self.layout = self.runtime.distributed, self.runtime.distributed.layout
        self.gradients = ShardedGradients(self.model, self.distributed)
        if not self.distributed.reports_loss:
            self.run_forward_backward = partial(_discard_sums, self.run_forward_backward)

    def _compute_first_pass_squared_grad_norm(self) -> Tensor:
        return self.gradients.reduce_and_compute_squared_norm(is_final=False)

    def _compute_squared_grad_norm(self) -> Tensor:
        return self.gradients.reduce_and_compute_squared_norm(is_final=True)

    def _step_optimizer(self) -> None:
        # Under tensor parallelism only some parameters are DTensors, and a fused update takes them all in one call.
        with implicit_replication() if self.layout.tensor_size > 1 else nullcontext():
            super()._step_optimizer()

    def _split_into_passes(self, micro_batches: Iterable[Batch], is_split_required: bool) -> list[Batch]:
        passes = super()._split_into_passes(micro_batches, is_split_required)
        for batch in passes:
            check_sequence_length(self.layout, batch["input_ids"].size(1), "the length of the loader's sequences")
        return passes


class PipelineTrainStep(ShardedTrainStep):
    """The step of a pipeline stage. Each of its passes is a stack of passes, which one call of the schedule runs."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.eval_model = self.pipeline = Pipeline(
            self.model, self.parallel_model, self.distributed, self.runtime.autocast
        )
        self.run_forward_backward, self.loss_names = self.pipeline.forward_backward, ["loss"]

    def _select_pass_sizes(self, sequence_count: int, is_split_required: bool) -> list[int]:
        sizes = select_pipeline_sizes(sequence_count, self.forward_sizes, self.layout.pipeline_size)
        return split_into_passes(sequence_count, sizes, is_split_required)

    def _split_into_passes(self, micro_batches: Iterable[Batch], is_split_required: bool) -> list[Batch]:
        return self.pipeline.group_passes(
            super()._split_into_passes(micro_batches, is_split_required), is_split_required
        )

    def _run_warmup_pass(self, batch: Batch) -> None:
        super()._run_warmup_pass({name: tensor[None] for name, tensor in batch.items()})


def _discard_sums(run_forward_backward: Any, **inputs: Tensor) -> Tensor:
    return torch.zeros_like(run_forward_backward(**inputs))
