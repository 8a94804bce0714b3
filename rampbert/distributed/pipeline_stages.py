"""Divide the layers among pipeline stages, and reduce a model to one stage.

The stage is still the model, with a placeholder for each module that another stage holds. So its parameters keep their
names, and `BERT.encode` and `BERT.forward` run as they are. The first and last stages both hold the token embedding.
"""

from itertools import pairwise
from typing import Any

import numpy as np
from torch import Tensor, nn

from rampbert.config import TrainConfig
from rampbert.model.encoder import BERT, BERTConfig
from rampbert.model.flops import count_layer_flops
from rampbert.utils.errors import UserError

TIED_PARAMETER_NAME = "embeddings.tokens.weight"


class RemoteModule(nn.Module):
    """The placeholder for another stage's module. It returns `output` if that is set, or else its first argument."""

    output: Tensor | None = None

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return x if self.output is None else self.output


def assign_layers(model: BERTConfig, train: TrainConfig, stage_count: int) -> list[range]:
    """Each stage's layers, at least one. It minimizes the sum of the stages' squared FLOPs, by dynamic programming."""
    flops = np.cumsum([0, *count_layer_flops(model, train)])
    stage_costs = np.where(flops > flops[:, None], (flops - flops[:, None]) ** 2, np.inf)  # by [start, stop]
    costs, best_starts = stage_costs[0], []
    for _ in range(stage_count - 1):
        best_starts.append((costs[:, None] + stage_costs).argmin(0))
        costs = (costs[:, None] + stage_costs).min(0)
    boundaries = [model.n_layers]
    for starts in reversed(best_starts):
        boundaries.insert(0, int(starts[boundaries[0]]))
    return [range(start, stop) for start, stop in pairwise([0, *boundaries])]


def find_overridden_method(model: BERT) -> str | None:
    """The name of a method that calls the blocks, if the model has its own."""
    names = "forward", "encode"
    return next((n for n in names if getattr(getattr(model, n), "__func__", None) is not getattr(BERT, n)), None)


def check_model_can_be_split(model: BERT, stages: list[range]) -> None:
    """Only the hidden states pass between stages, so code or weights that span the blocks would compute wrongly."""
    if method_name := find_overridden_method(model):
        raise UserError(
            f"run.pipeline_parallel_size must be 1 for {type(model).__name__}, which overrides `{method_name}`"
        )
    stage_by_module = {f"blocks.{layer}": stage for stage, layers in enumerate(stages) for layer in layers}
    stage_by_module |= {"embeddings": 0, "final_norm": len(stages) - 1, "head": len(stages) - 1}
    stage_by_tensor: dict[Tensor, int] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        stage = stage_by_module.get(".".join(name.split(".")[: 2 if name.startswith("blocks.") else 1]))
        if stage is None or stage_by_tensor.setdefault(tensor, stage) != stage:
            raise UserError(f"run.pipeline_parallel_size must be 1, because {name} belongs to no single stage")


def remove_other_stages(model: Any, layers: range) -> None:
    """Replace the modules outside `layers` by placeholders."""
    is_last = layers.stop == len(model.blocks)
    for layer in set(range(len(model.blocks))) - set(layers):
        model.blocks[layer] = RemoteModule()
    if layers.start > 0:
        tokens, model.embeddings = model.embeddings.tokens, RemoteModule()
        if is_last:
            model.embeddings.tokens = tokens
    if not is_last:
        model.final_norm, model.head = RemoteModule(), RemoteModule()
