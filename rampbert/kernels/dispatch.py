"""Which implementation of each fused operation a model runs. The choice is stored on the model's own modules."""

from collections.abc import Mapping

from torch import nn

type Backend = str  # "torch" or "triton"
OPERATIONS = ("attention", "geglu", "mlm_loss")


class FusedModule(nn.Module):
    """A module that passes its `backend` to the dispatch function of its `operation`."""

    operation: str
    backend: Backend = "torch"


def set_backends(model: nn.Module, backends: Mapping[str, Backend]) -> None:
    """Set the backend of each FusedModule in `model`. An operation that is not in `backends` uses PyTorch."""
    if "triton" in backends.values():
        register_triton_operators()
    for module in model.modules():
        if isinstance(module, FusedModule):
            module.backend = backends.get(module.operation, "torch")


def register_triton_operators() -> None:
    """Register `torch.ops.rampbert.*` by importing their modules, which must not happen inside a compiled graph."""
    import rampbert.kernels.geglu_triton
    import rampbert.kernels.mlm_loss_triton
    import rampbert.kernels.triton_attention.custom_op  # noqa: F401
