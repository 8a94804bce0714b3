"""`run.precision=fp8`: run the matmuls of the blocks and of the output projection in FP8, during training steps.

The parameters stay fp32 and the modules stay as they are, so checkpoints and exports do not change. A standard `modern`
block runs as two fused sublayers, whose kernels write FP8 themselves. Any other block runs its own code, with each
`nn.Linear` in FP8; the separate casts then cost about what the matmuls save.
"""

import hashlib
import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rampbert.kernels.dispatch import Backend
from rampbert.kernels.dropout import Dropout
from rampbert.kernels.fp8.activations import Activation, AttentionActivation, GegluActivation
from rampbert.kernels.fp8.functions import Fp8Linear, Fp8MlmLoss, Fp8Sublayer, Sublayer
from rampbert.kernels.fp8.projection import ALIGNMENT, DTYPES, SCALING_SIZE, Fp8Projection
from rampbert.kernels.mlm_loss import mlm_loss
from rampbert.model import encoder
from rampbert.model.encoder import BERT, Attention, Block, FeedForward, gather_positions
from rampbert.model.equivalence import has_hooks
from rampbert.utils.logging import log_info

STANDARD_CLASSES = Block, Attention, FeedForward, Dropout, nn.Linear, nn.LayerNorm, nn.Identity
STANDARD_MODULE_NAMES = {"attention_norm", "attention.qkv", "attention.out", "ffn_norm", "ffn.up", "ffn.out"}
# Of the source that `_run_fused_block` reproduces. An edit there turns the fusion off, until both are updated.
STANDARD_SOURCE_HASH = "c2c3db2f8dc505c8"


class Fp8Model:
    """A model's FP8 projections, with their scales in one tensor. They are used only while `is_active`."""

    def __init__(self, model: BERT, backend: Backend, device: torch.device) -> None:
        modules: list[Any] = [module for module in model.blocks.modules() if _is_quantizable(module)]
        if model.head.loss_function is mlm_loss and not model.head.negatives:
            modules.append(model.embeddings.tokens)
        self.scaling = torch.zeros(len(modules), len(DTYPES), SCALING_SIZE, device=device)
        self.projections = {
            module: Fp8Projection(module, scaling, backend)
            for module, scaling in zip(modules, self.scaling, strict=True)
        }
        self.backend, self.is_active = backend, False
        self.block_structures: dict[Block, list[Any]] = {}  # of the fused blocks, at the start

    def run_linear(self, linear: nn.Linear, x: Tensor) -> Tensor:
        if not self.is_active:
            return nn.Linear.forward(linear, x)
        return Fp8Linear.apply(x, linear.weight, linear.bias, self.projections[linear])

    def run_block(self, block: Block, *args: Any, **kwargs: Any) -> Tensor:
        if not self.is_active or _describe_structure(block) != self.block_structures[block]:  # changed by a callback
            return Block.forward(block, *args, **kwargs)
        return self._run_fused_block(block, *args, **kwargs)

    def compute_mlm_loss(
        self, embedding: nn.Embedding, hidden: Tensor, weight: Tensor, bias: Tensor, labels: Tensor, backend: Backend
    ) -> Tensor:
        if not self.is_active or weight is not embedding.weight:
            return mlm_loss(hidden, weight, bias, labels, backend)
        return Fp8MlmLoss.apply(hidden, weight, bias, labels, self.projections[embedding])

    def _run_fused_block(
        self, block: Block, x: Tensor, rope: Tensor | None, key_mask: Tensor | None, document_ids: Tensor | None,
        keep: Tensor | None,
    ) -> Tensor:  # fmt: skip
        """`Block.forward` of a pre-norm block."""
        attention, ffn = block.attention, block.ffn
        arguments = attention.n_heads, rope, key_mask, document_ids, attention.window_radius, keep
        activation = AttentionActivation(self.backend, attention.backend, *arguments)
        x, attended = self._run_sublayer(x, None, block.attention_norm, attention.qkv, activation, attention.out)
        x, addend = gather_positions(x, keep), block.drop(attended)
        x, output = self._run_sublayer(x, addend, block.ffn_norm, ffn.up, GegluActivation(self.backend), ffn.out)
        return x + block.drop(output)

    def _run_sublayer(
        self, x: Tensor, addend: Tensor | None, norm: Any, first: nn.Linear, activation: Activation, second: nn.Linear
    ) -> tuple[Tensor, Tensor]:
        norm_weight, eps = (None, 0.0) if isinstance(norm, nn.Identity) else (norm.weight, norm.eps)
        sublayer = Sublayer(eps, self.projections[first], activation, self.projections[second])
        return Fp8Sublayer.apply(x, addend, norm_weight, first.weight, second.weight, sublayer)


@contextmanager
def apply_fp8(model: BERT, backend: Backend, device: torch.device | None = None) -> Iterator[Fp8Model]:
    """Override the forward methods of `model` until the context exits. It runs on `device`; None: where it is now."""
    fp8 = Fp8Model(model, backend, device or model.head.bias.device)
    blocks: list[Any] = list(model.blocks)
    fused_blocks = list(filter(_is_standard_block, blocks)) if compute_source_hash() == STANDARD_SOURCE_HASH else []
    if unfused_count := len(blocks) - len(fused_blocks):
        log_info(f"fp8: {unfused_count} blocks are not standard `modern` ones, so bf16 may be faster")
    # Their kernels are fused already, and write the amax in place, which a compiled backward pass cannot express.
    run_linear, run_block, compute_mlm_loss = map(
        torch.compiler.disable, (fp8.run_linear, fp8.run_block, fp8.compute_mlm_loss)
    )
    with ExitStack() as exit_stack:

        def override(module: nn.Module, name: str, function: Callable[..., Tensor], argument: nn.Module) -> None:
            vars(module)[name] = partial(function, argument)
            exit_stack.callback(vars(module).pop, name, None)

        for module in fp8.projections:
            if isinstance(module, nn.Linear):
                override(module, "forward", run_linear, module)
            else:
                override(model.head, "loss_function", compute_mlm_loss, module)
        for block in fused_blocks:
            override(block, "forward", run_block, block)
            fp8.block_structures[block] = _describe_structure(block)
        yield fp8


def compute_source_hash() -> str | None:
    """The hash of the standard block's code, as it is now. No probe input could show every edit."""
    functions: list[Any] = [Block.forward, Attention.forward, FeedForward.forward, encoder.attention, encoder.geglu]
    try:
        return hashlib.sha256("".join(map(inspect.getsource, functions)).encode()).hexdigest()[:16]
    except (OSError, TypeError):  # patched with a function that has no source
        return None


def _is_quantizable(module: nn.Module) -> bool:
    is_plain_linear = isinstance(module, nn.Linear) and _has_standard_forward(module)
    return is_plain_linear and isinstance(module.weight, nn.Parameter) and min(module.weight.shape) >= ALIGNMENT


def _has_standard_forward(module: nn.Module) -> bool:
    return "forward" not in vars(module) and any(type(module).forward is cls.forward for cls in STANDARD_CLASSES)


def _is_standard_block(block: Block) -> bool:
    """Whether `block` has no module, hook, parameter or setting that `_run_fused_block` would skip."""
    modules = dict(block.named_modules())
    parameter_names = {name.removesuffix(".weight") for name, _ in block.named_parameters()}
    return (
        parameter_names | {"attention_norm"} == STANDARD_MODULE_NAMES
        and all(map(_has_standard_forward, modules.values()))
        and not any(has_hooks(module) for module in modules.values() if module is not block)
        and all(isinstance(modules.get(name), nn.LayerNorm | nn.Identity) for name in ("attention_norm", "ffn_norm"))
        and all(_is_quantizable(modules[name]) for name in STANDARD_MODULE_NAMES if "." in name)
        and (block.post_norm, block.ffn.gated, block.attention.dropout) == (False, True, 0)
    )


def _describe_structure(block: Block) -> list[Any]:
    _, *modules = block.modules()
    settings = block.post_norm, getattr(block.ffn, "gated", None), getattr(block.attention, "dropout", None)
    return [settings, *((module, module.forward, has_hooks(module)) for module in modules)]
