"""Quantization-aware training (QAT) and quantized exports, on torchao.

Each `nn.Linear` of the blocks is quantized: its weight symmetrically, with a scale for each output channel, and its
input asymmetrically to int8, with a scale and a zero point computed for each token. Embeddings, norms, attention and
heads stay in floating point. Fake quantization rounds to those values and back, and passes the gradient straight
through. The parameters stay fp32 and the modules stay as they are, so checkpoints and the optimizer do not change.

torchao takes seconds to import, so the functions that need it import it.
"""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from rampbert.model.encoder import BERT
from rampbert.model.hf_export import CUSTOM_MODEL_TYPE, WEIGHTS_FILENAME
from rampbert.utils.errors import UserError, require_package
from rampbert.utils.filesystem import read_json, write_json

WEIGHT_RANGES = {"int8": (-128, 127), "int4": (-8, 7)}
ACTIVATION_RANGE = WEIGHT_RANGES["int8"]
BLOCK_WEIGHT_NAME = re.compile(r".*\.\d+\..*\.weight")  # in `transformers`, only a block's names have a layer index


class FakeQuantizer:
    """Runs linear layers with fake quantization while `is_enabled`. With no `weight_dtype`, only their inputs have it.

    torchao's own FakeQuantizedLinear would replace the modules, and store its scales in each pass, which rules out a
    CUDA graph. This computes the same values from torchao's primitives.
    """

    def __init__(self, weight_dtype: str | None) -> None:
        require_package("torchao", "quantization")
        from torchao.quantization import quant_primitives

        self.primitives, self.is_enabled = quant_primitives, True
        self.weight_range = WEIGHT_RANGES[weight_dtype] if weight_dtype else None

    def run_linear(self, linear: nn.Linear, x: Tensor) -> Tensor:
        weight: Tensor = linear.weight
        if self.is_enabled:
            x = self._fake_quantize_rows(x, self.primitives.MappingType.ASYMMETRIC, ACTIVATION_RANGE)
            if self.weight_range:
                weight = self._fake_quantize_rows(weight, self.primitives.MappingType.SYMMETRIC, self.weight_range)
        return F.linear(x, weight, linear.bias)

    def _fake_quantize_rows(self, x: Tensor, mapping_type: Any, value_range: tuple[int, int]) -> Tensor:
        rows = x.detach().float().reshape(-1, x.size(-1))  # a scale rounded to bf16 would not be the export's
        block_size, primitives = (1, x.size(-1)), self.primitives
        scale, zero_point = primitives.choose_qparams_affine(rows, mapping_type, block_size, torch.int8, *value_range)
        arguments = block_size, scale, zero_point, torch.int8, *value_range
        rounded = primitives.dequantize_affine(primitives.quantize_affine(rows, *arguments), *arguments)
        return rounded.view_as(x).to(x.dtype) + (x - x.detach())  # the straight-through estimator


@contextmanager
def apply_fake_quantization(model: BERT, weight_dtype: str | None) -> Iterator[FakeQuantizer]:
    """Override the forward methods of the blocks' linear layers until the context exits."""
    quantizer = FakeQuantizer(weight_dtype)
    with ExitStack() as exit_stack:
        for name, module in model.blocks.named_modules(prefix="blocks"):
            if isinstance(module, nn.Linear):
                if "forward" in vars(module) or type(module).forward is not nn.Linear.forward:
                    raise UserError(f"cannot quantize {name}: it overrides the forward method of nn.Linear")
                vars(module)["forward"] = partial(quantizer.run_linear, module)
                exit_stack.callback(vars(module).pop, "forward", None)
        yield quantizer


def is_quantized_at(budget_fraction: float, quantization_frac: float) -> bool:
    """Whether the step that ends at `budget_fraction` is in the final `quantization_frac` of the budget."""
    return quantization_frac == 1 or round(budget_fraction + quantization_frac, 9) > 1


def quantize_directory(directory: Path, weight_dtype: str) -> None:
    """Rewrite the weights and the config of a new export in torchao's safetensors format, which needs no pickle."""
    if (hf_config := read_json(directory / "config.json"))["model_type"] == CUSTOM_MODEL_TYPE:
        raise UserError("--quantize writes a transformers model, not a custom one; `eval --quantize` scores either")
    from torchao.prototype.safetensors.safetensors_support import flatten_tensor_state_dict
    from torchao.quantization import Int8DynamicActivationIntxWeightConfig, PerAxis, quantize_
    from transformers import TorchAoConfig

    config = Int8DynamicActivationIntxWeightConfig(getattr(torch, weight_dtype), PerAxis(0))
    weights, unquantized_modules = load_file(path := directory / WEIGHTS_FILENAME), []
    for name in [name for name, tensor in weights.items() if tensor.ndim == 2]:
        if BLOCK_WEIGHT_NAME.fullmatch(name):
            linear = nn.Linear(1, 1, bias=False, device="meta")
            linear.weight = nn.Parameter(weights[name])
            quantize_(linear, config)
            weights[name] = linear.weight.detach()
        else:
            unquantized_modules.append(name.removesuffix(".weight"))
    tensors, metadata = flatten_tensor_state_dict(weights)
    path.unlink()  # not overwritten in place, because the unquantized tensors are memory-mapped from it
    try:
        save_file(tensors, path, metadata=metadata | {"format": "pt"})
    except SafetensorError as error:
        raise UserError(f"cannot write {path}: {error}") from None
    hf_config["quantization_config"] = TorchAoConfig(config, modules_to_not_convert=unquantized_modules).to_dict()
    write_json(directory / "config.json", hf_config)


def read_weight_dtype(directory: Path) -> str | None:
    """The weight dtype of a quantized export, or None for any other model directory.

    The config is compared as plain data: torchao's own parser imports the modules that the file names.
    """
    match read_json(directory / "config.json").get("quantization_config"):
        case None:
            return None
        case {
            "quant_type": {
                "default": {
                    "_type": "Int8DynamicActivationIntxWeightConfig",
                    "_data": {"weight_dtype": {"_data": "int8" | "int4" as weight_dtype}},
                }
            }
        }:
            return weight_dtype
    raise UserError(f"{directory} has a quantization_config that `rampbert export --quantize` does not write")


def dequantize_weights(tensors: dict[str, Tensor], directory: Path) -> dict[str, Tensor]:
    """If `directory` is a quantized export, replace the components of each of its weights by their fp32 value."""
    if not read_weight_dtype(directory):
        return tensors
    tensors = dict(tensors)
    for module in [name.removesuffix("._weight_qdata") for name in tensors if name.endswith("._weight_qdata")]:
        values, scale, zero_point = (
            tensors.pop(f"{module}._weight_{component}", None) for component in ("qdata", "scale", "zero_point")
        )
        if values is None or scale is None or zero_point is None or scale.shape != (len(values), 1):
            raise UserError(f"{directory}: {module} lacks one scale and one zero point for each output channel")
        tensors[f"{module}.weight"] = (values.float() - zero_point) * scale
    return tensors
