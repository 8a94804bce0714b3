"""Build a model without memory for its parameters, and allocate each rank's shards afterwards."""

import gc
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary


def build_on_meta[Model: nn.Module](build_model: Callable[[], Model]) -> Model | None:
    """Build a model whose parameters are on the meta device. Buffers stay real, unlike under `torch.device("meta")`.

    Returns None if loading a `state_dict` would not make it equal to a plain build: if its constructor reads a weight,
    draws random numbers for anything but a registered parameter, or creates weights outside the model.
    """
    replacements, meta_parameters, model = WeakIdKeyDictionary(), WeakIdKeyDictionary(), None

    def replace_parameter(module: nn.Module, name: str, parameter: nn.Parameter | None) -> Any:
        if type(parameter) is not nn.Parameter or parameter.is_meta:
            return None
        if parameter not in replacements:  # so that a shared parameter stays shared
            replacements[parameter] = _create_empty_like(parameter, "meta")
            meta_parameters[replacements[parameter]] = True
        return replacements[parameter]

    with torch.random.fork_rng(devices=[]):
        rng_state = torch.get_rng_state()
        with nn.modules.module.register_module_parameter_registration_hook(replace_parameter), suppress(Exception):
            model = build_model()  # a plain build reports any error that does not come from the meta device
        if model is None or not torch.equal(rng_state, torch.get_rng_state()):
            return None
    gc.collect()  # frees the parameters of modules that a subclass has replaced
    replacements.clear()  # its weak references would also prevent `swap_tensors`
    attributes = [value for module in model.modules() for value in vars(module).values() if torch.is_tensor(value)]
    meta_tensors = {tensor for tensor in [*meta_parameters, *model.buffers(), *attributes] if tensor.is_meta}
    return model if meta_tensors <= set(model.state_dict(keep_vars=True).values()) else None


def allocate_parameters(model: nn.Module, device: torch.device) -> None:
    """Move `model` to `device`. What was on the meta device is then uninitialized, and must be loaded."""
    for tensor in [*model.parameters(), *model.buffers()]:
        if tensor.is_meta:  # in place, so that a shared parameter stays shared
            torch.utils.swap_tensors(tensor, _create_empty_like(tensor, device))
    model.to(device)  # this also points FSDP to the new storage


def _create_empty_like(tensor: Tensor, device: torch.device | str) -> Tensor:
    empty = torch.empty_like(tensor.detach(), device=device)
    if isinstance(tensor, nn.Parameter):
        empty = nn.Parameter(empty, tensor.requires_grad)
    vars(empty).update(vars(tensor))
    return empty
