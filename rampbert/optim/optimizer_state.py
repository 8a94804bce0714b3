"""An optimizer's state by parameter name, so that any parallel layout can load it."""

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from rampbert.utils.errors import UserError


def get_optimizer_state(model: nn.Module, optimizer: Optimizer) -> dict[str, Tensor]:
    """Keys are "PARAMETER/FIELD". Hyperparameters are left out: a branch may change them in its config."""
    return {
        f"{name}/{field_name}": torch.as_tensor(value)
        for name, parameter in model.named_parameters()
        for field_name, value in optimizer.state.get(parameter, {}).items()
        if value is not None
    }


def load_optimizer_state(model: nn.Module, optimizer: Optimizer, state: dict[str, Tensor]) -> None:
    """A plain CPU tensor of `state` may be memory-mapped, and is copied. Any other becomes the optimizer's own."""
    parameters = dict(model.named_parameters())
    fused = {parameter for group in optimizer.param_groups if group.get("fused") for parameter in group["params"]}
    for key, tensor in state.items():
        name, field_name = key.split("/")
        if (parameter := parameters.get(name)) is None:
            raise UserError(f"the checkpoint has optimizer state for {name}, which this model lacks")
        if field_name == "step" and parameter not in fused:  # an unfused optimizer counts steps on the host
            optimizer.state[parameter][field_name] = tensor.clone() if tensor.is_floating_point() else int(tensor)
        else:
            optimizer.state[parameter][field_name] = tensor.to(
                parameter.device, copy=tensor.is_cpu and type(tensor) is Tensor
            )
