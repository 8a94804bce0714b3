"""Estimate the device memory of a rank in a parallel layout, from the sizes of the standard model's tensors."""

import math
from typing import NamedTuple

import torch

from rampbert.config import Config
from rampbert.data.masking import get_max_predictions_per_seq
from rampbert.distributed.layout import ParallelLayout
from rampbert.distributed.pipeline_stages import TIED_PARAMETER_NAME, assign_layers, remove_other_stages
from rampbert.model.encoder import BERT, BERTConfig

TENSOR_SHARDED_SUFFIXES = TIED_PARAMETER_NAME, "qkv.weight", "qkv.bias", "up.weight", "up.bias", "out.weight"


class StageMemory(NamedTuple):
    """Bytes on each rank of one pipeline stage, during a step."""

    layers: range
    weights: int
    optimizer: int
    gradients: int
    gathered: int  # the weights that FSDP holds unsharded
    activations: int

    @property
    def total(self) -> int:
        return sum(self[1:])


def estimate_memory(
    model: BERTConfig,
    config: Config,
    layout: ParallelLayout,
    forward_size: int,
    device: torch.device,
    dtype: torch.dtype,
) -> list[StageMemory]:
    """One entry for each stage, for passes of `forward_size` sequences under autocast to `dtype`."""
    shard_count, stages = layout.data_size if layout.fsdp else 1, []
    for stage, layers in enumerate(assign_layers(model, config.train, layout.pipeline_size)):
        sizes = _count_elements(model, layers, layout.tensor_size)
        element_count = sum(sizes.values())
        state_bytes = sum(size * _get_state_bytes(name, config) for name, size in sizes.items())
        gathered_count = element_count if layout.uses_fully_shard else 0
        if layout.pipeline_size == 1 and gathered_count:  # the root's weights, one block's and the next one's
            block_count = sum(size for name, size in sizes.items() if name.startswith("blocks."))
            gathered_count += min(2, len(layers)) * block_count // len(layers) - block_count
        activations = _estimate_activations(model, config, layout, layers, forward_size, device, dtype)
        stages.append(
            StageMemory(
                layers,
                weights=4 * element_count // shard_count,
                optimizer=state_bytes // shard_count,
                # FSDP accumulates them unsharded, and a pass computes each one before it adds it.
                gradients=4 * (element_count + max(sizes.values())),
                gathered=4 * gathered_count,
                activations=(layout.pipeline_size - stage) * activations,  # the passes that 1F1B has in flight
            )
        )
    return stages


def _count_elements(config: BERTConfig, layers: range, tensor_size: int) -> dict[str, int]:
    """Of each parameter of a stage, after tensor parallelism."""
    with torch.device("meta"):
        model = BERT(config)
    remove_other_stages(model, layers)
    return {
        name: math.ceil(parameter.numel() / (tensor_size if name.endswith(TENSOR_SHARDED_SUFFIXES) else 1))
        for name, parameter in model.named_parameters()
    }


def _get_state_bytes(name: str, config: Config) -> int:
    """The optimizer's bytes for each element of the parameter `name`."""
    is_linear = name.endswith((".qkv.weight", ".up.weight", ".out.weight", ".dense.weight"))
    if config.train.optimizer == "Muon" and is_linear:
        return 4
    return 2 if config.train.eight_bit and is_linear else 8


def _estimate_activations(
    model: BERTConfig,
    config: Config,
    layout: ParallelLayout,
    layers: range,
    forward_size: int,
    device: torch.device,
    dtype: torch.dtype,
) -> int:
    """The bytes that one uncompiled pass saves for its backward pass. Compilation saves fewer."""
    d_model, seq_len, tensor_size, size = model.d_model, config.train.seq_len, layout.tensor_size, dtype.itemsize
    predicted_fraction = get_max_predictions_per_seq(config.train) / seq_len
    # For each token. A linear layer saves its whole input, also under sequence parallelism.
    residual = 4 * d_model / (tensor_size if layout.sequence_parallel else 1)
    keys_and_values = residual + size * d_model * (1 + 2 / tensor_size)
    ffn = size * model.ffn_size * (4 if model.spec.gated_ffn else 2) / tensor_size
    after_qkv = residual + size * d_model * (1 + 2 / tensor_size) + ffn

    def estimate_layer(layer: int) -> float:
        is_last, radius = layer == model.n_layers - 1, model.get_window_radius(layer)
        key_count = min(seq_len, 3 * max(16, radius)) if radius and not is_last else seq_len
        scores = 0 if device.type == "cuda" else (4 if size == 4 else 6) * model.n_heads * key_count / tensor_size
        return keys_and_values + (after_qkv + scores) * (predicted_fraction if is_last else 1)

    token_bytes = [estimate_layer(layer) for layer in layers]
    if config.run.recompute:
        token_bytes = [max(token_bytes), len(layers) * residual]
    if layers.stop == model.n_layers:
        candidate_count = model.vocab_size / tensor_size
        if config.train.negatives:
            candidate_count = min(
                model.vocab_size, config.train.negatives + forward_size * seq_len * predicted_fraction
            )
        token_bytes.append(predicted_fraction * 8 * (candidate_count + 2 * d_model))  # the logits and their gradient
    # Autocast also saves a copy of each weight.
    layer_weights = d_model * (4 * d_model + (3 if model.spec.gated_ffn else 2) * model.ffn_size) / tensor_size
    weight_copies = size * layer_weights * (1 if config.run.recompute else len(layers)) if size < 4 else 0
    return round(forward_size * seq_len * sum(token_bytes) + weight_copies)
