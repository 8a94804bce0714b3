"""Muon (Jordan et al., 2024) for the hidden matrices, combined with another optimizer for all other parameters.

Muon replaces a matrix's momentum by the nearest semi-orthogonal matrix, so an update's spectral norm is the learning
rate at any hidden size. Matrices of one shape are processed as one batch, so depth adds no kernel launches. If they
are sharded, one rank receives and orthogonalizes each.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from rampbert.config import TrainConfig
from rampbert.distributed.shards import (
    count_shards,
    gather_to_owners,
    get_local_shard,
    get_packed_part_count,
    list_local_chunks,
    list_sharded_axes,
    scatter_from_owners,
)
from rampbert.model.encoder import BERT
from rampbert.utils.device import get_best_precision

NEWTON_SCHULZ_STEPS = 5
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)  # of the odd polynomial that each step applies to singular values
ROW_VARIANCE_DECAY = 0.95
MAX_STACK_ELEMENTS = 1 << 25  # on each rank; it bounds the temporary tensors


def create_muon(
    model: BERT, config: TrainConfig, create_other_optimizer: Callable[[list[dict[str, Any]]], Optimizer]
) -> Optimizer:
    """Muon for the linear layers. `create_other_optimizer` gets the groups of embeddings, norms and biases."""
    modules = [module for name, module in model.named_modules() if name.startswith("blocks.") or name == "head.dense"]
    matrices = {module.weight for module in modules if isinstance(module, nn.Linear)}

    def select_groups(weight_decay: float, is_matrix: bool) -> list[dict[str, Any]]:
        return [
            group | {"params": [parameter for parameter in group["params"] if (parameter in matrices) == is_matrix]}
            for group in model.get_optim_groups(weight_decay)
        ]

    weight_decay = config.weight_decay if config.muon_weight_decay is None else config.muon_weight_decay
    groups = [group | {"lr_scale": config.muon_lr_scale} for group in select_groups(weight_decay, is_matrix=True)]
    muon = Muon(groups, config.max_lr, weight_decay, config.muon_momentum, config.muon_normalize_rows)
    return CombinedOptimizer(create_other_optimizer(select_groups(config.weight_decay, is_matrix=False)), muon)


def orthogonalize(matrices: Tensor) -> Tensor:
    """Move the singular values of each matrix of [count, rows, columns] close to 1, in bf16 where that is fast."""
    if matrices.size(1) > matrices.size(2):  # the Gram matrix of the shorter side is smaller
        return orthogonalize(matrices.mT).mT
    x = _cast_for_newton_schulz(matrices)
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def _cast_for_newton_schulz(matrices: Tensor) -> Tensor:
    return matrices.bfloat16() if get_best_precision(matrices.device) == "bf16" else matrices


class Muon(Optimizer):
    """The update of `torch.optim.Muon`, optionally with NorMuon's row normalization (Li et al., 2025).

    Like a fused torch optimizer, it divides the gradients by `grad_scale` and skips a step if `found_inf` is 1. Both
    are scalars on the device, so the host never waits.
    """

    grad_scale: Tensor | float = 1.0
    found_inf: Tensor | float = 0.0

    def __init__(self, params: Any, lr: float, weight_decay: float, momentum: float, normalize_rows: bool) -> None:
        defaults = {"lr": lr, "weight_decay": weight_decay, "momentum": momentum, "normalize_rows": normalize_rows}
        super().__init__(params, defaults | {"fused": True})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            by_shape = defaultdict(list)
            for parameter in group["params"]:
                if parameter.grad is not None:
                    sharding = getattr(parameter, "placements", None), get_packed_part_count(parameter)
                    by_shape[parameter.shape, sharding].append(parameter)
            for (shape, _), parameters in by_shape.items():
                count = max(1, MAX_STACK_ELEMENTS // shape.numel()) * count_shards(parameters[0])
                for start in range(0, len(parameters), count):
                    self._update_stack(parameters[start : start + count], group)

    def _update_stack(self, parameters: list[Tensor], group: dict[str, Any]) -> None:
        rows, columns = parameters[0].shape
        momentum, is_applied = group["momentum"], 1 - self.found_inf  # 0 makes every update below an identity
        buffers = self._get_state(parameters, "momentum_buffer", torch.zeros_like)

        updates = torch.stack([get_local_shard(parameter.grad) for parameter in parameters])
        updates.mul_(is_applied / self.grad_scale).nan_to_num_()  # 0 times a non-finite gradient is NaN
        torch._foreach_mul_(buffers, 1 - (1 - momentum) * is_applied)
        torch._foreach_add_(buffers, updates.unbind(), alpha=1 - momentum)
        torch._foreach_lerp_(updates.unbind(), buffers, momentum)  # Nesterov momentum

        axes = list_sharded_axes(parameters[0])
        owned = gather_to_owners(_cast_for_newton_schulz(updates), axes)  # the order of the rows does not matter
        updates.copy_(scatter_from_owners(orthogonalize(owned) if len(owned) else owned, axes, len(parameters)))
        scale = -group["lr"] * max(1, rows / columns) ** 0.5 * is_applied
        if group["normalize_rows"]:
            scale = scale * self._compute_row_scales(parameters, updates, is_applied)
        updates.mul_(scale)
        weights = [get_local_shard(parameter) for parameter in parameters]
        torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"] * is_applied)
        torch._foreach_add_(weights, updates.unbind())

    def _compute_row_scales(self, parameters: list[Tensor], updates: Tensor, is_applied: Tensor | float) -> Tensor:
        """Factors [count, rows, 1] that divide each row by its running RMS, and keep each matrix's Frobenius norm.

        `updates` and the result have this rank's rows. The state has all rows, in the plain model's order.
        """
        buffers = self._get_state(parameters, "row_variance", lambda parameter: updates.new_zeros(len(parameter)))
        squares = updates.norm(dim=2).square()
        local_rows: Any = slice(None)
        if axes := list_sharded_axes(parameters[0]):
            local_rows = _get_local_rows(parameters[0])
            squares = squares.new_zeros(len(buffers), len(buffers[0])).index_copy_(1, local_rows, squares)
            for axis in axes:
                torch.distributed.all_reduce(squares, group=axis.group)
        variances = torch.stack(buffers).lerp_(squares, (1 - ROW_VARIANCE_DECAY) * is_applied)
        torch._foreach_copy_(buffers, variances.unbind())
        weights = 1 / variances.clamp(min=1e-12)
        weights *= squares.sum(1, keepdim=True) / (squares * weights).sum(1, keepdim=True).clamp(min=1e-12)
        return weights.sqrt()[:, local_rows, None]

    def _get_state(self, parameters: list[Tensor], name: str, create: Callable[[Tensor], Tensor]) -> list[Tensor]:
        """This rank's shard of each parameter's state tensor, which `create` makes at its first use."""
        for parameter in parameters:
            if name not in self.state[parameter]:
                self.state[parameter][name] = create(parameter)
        return [get_local_shard(self.state[parameter][name]) for parameter in parameters]


def _get_local_rows(parameter: Tensor) -> Tensor:
    """The index in the plain matrix of each row of this rank's shard."""
    rows = torch.arange(len(parameter), device=parameter.device)
    chunks = list_local_chunks("", parameter, get_packed_part_count(parameter))
    return torch.cat([rows[:0], *(rows[chunk.region[0]] for chunk in chunks)])


class CombinedOptimizer(Optimizer):
    """Optimizers of disjoint parameters, behind one `param_groups` and one `state`."""

    def __init__(self, *optimizers: Optimizer) -> None:
        super().__init__([group for optimizer in optimizers for group in optimizer.param_groups], {})
        self.optimizers = optimizers
        self.defaults["fused"] = all(optimizer.defaults.get("fused") for optimizer in optimizers)

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        groups = iter(self.param_groups)
        scalars = {name: value for name, value in vars(self).items() if name in ("grad_scale", "found_inf")}
        for optimizer in self.optimizers:  # assigned at every step, because load_state_dict replaces both objects
            vars(optimizer).update(
                scalars, state=self.state, param_groups=[next(groups) for _ in optimizer.param_groups]
            )
            optimizer.step()
