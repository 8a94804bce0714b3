"""Create the optimizer that `train.optimizer` names. To add one, add its name there and a case here."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from rampbert.config import TrainConfig
from rampbert.model.encoder import BERT
from rampbert.optim.lr_scheduler import OneCycleScheduler
from rampbert.optim.muon import create_muon
from rampbert.utils.errors import require_package


def get_optimizer_and_scheduler(model: BERT, train_config: TrainConfig) -> tuple[Optimizer, OneCycleScheduler]:
    """The config's optimizer, and a scheduler that steps once for each of `total_microbatches` micro-batches."""
    config = replace(train_config)  # a validated copy: the caller may have edited it
    match config.optimizer:
        case "Adam" | "AdamW":
            optimizer = _create_adam(model, config, model.get_optim_groups(config.weight_decay))
        case "Muon":
            optimizer = create_muon(model, config, partial(_create_adam, model, config))
    return optimizer, OneCycleScheduler(optimizer, config)


def _create_adam(model: BERT, config: TrainConfig, groups: list[dict[str, Any]]) -> Optimizer:
    settings: dict[str, Any] = {"lr": config.max_lr, "betas": (config.b1, config.b2), "eps": config.eps}
    if config.eight_bit:
        return _create_8bit_adam(model, groups, settings, coupled_decay=config.optimizer == "Adam")
    optimizer_class = torch.optim.Adam if config.optimizer == "Adam" else torch.optim.AdamW
    return optimizer_class(groups, fused=True if config.fused is not False else None, **settings)


def _create_8bit_adam(
    model: nn.Module, groups: list[dict[str, Any]], settings: dict[str, Any], coupled_decay: bool
) -> Optimizer:
    require_package("bitsandbytes", "train.eight_bit")
    from bitsandbytes.optim import AdamW8bit

    # The optimizer state of rare tokens is too small for 8 bits.
    embeddings = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}

    class EightBitAdam(AdamW8bit):
        # The library's own way to set bits is a global registry, which leaks into later optimizers.
        def get_config(self, gindex: int, pindex: int, group: dict[str, Any]) -> dict[str, Any]:
            config = super().get_config(gindex, pindex, group)
            if group["params"][pindex] in embeddings:
                config["optim_bits"] = 32
            if coupled_decay:
                config["weight_decay"] = 0.0
            return config

        # The library's Adam decays weights as AdamW does, so Adam's decay is added here.
        def update_step(self, group: dict[str, Any], p: nn.Parameter, gindex: int, pindex: int) -> None:
            if coupled_decay and p.grad is not None:
                p.grad.add_(p.detach(), alpha=group["weight_decay"])
            super().update_step(group, p, gindex, pindex)

    return EightBitAdam(groups, **settings)
