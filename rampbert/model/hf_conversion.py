"""Convert weights and configs between the native format and that of Hugging Face `transformers` (hf)."""

import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from rampbert.data.tokenizer import SpecialIds
from rampbert.model.architectures import ARCHITECTURES
from rampbert.model.encoder import BERTConfig
from rampbert.utils.errors import UserError

REQUIRED_HF_CONFIG = {"is_decoder": False, "is_causal": False, "rope_scaling": None}
OPTIONAL_CONFIG_KEYS = {"norm_eps", "init_std", "type_vocab_size"}  # BERTConfig has the defaults of `transformers`
# These describe the source's files. An export has fp32 weights, and no code.
STORAGE_CONFIG_KEYS = {"dtype", "torch_dtype", "quantization_config", "auto_map"}
GLOBAL, LOCAL = "full_attention", "sliding_attention"


def convert_weights_to_hf(state: dict[str, Tensor], arch: str) -> dict[str, Tensor]:
    """Rename a native state dict, on the CPU. A fused QKV weight is split along dimension 0 where hf has three."""
    hf_state: dict[str, Tensor] = {}
    for name, tensor in state.items():
        hf_names = get_hf_parameter_names(name, arch)
        for hf_name, chunk in zip(hf_names, tensor.chunk(len(hf_names)), strict=True):
            hf_state[hf_name] = chunk.to("cpu", copy=len(hf_names) > 1)
    return hf_state


def convert_config_to_hf(
    config: BERTConfig, special_ids: SpecialIds, source_config: dict[str, Any] | None = None
) -> dict[str, Any]:
    """The content of config.json. `source_config` supplies every key that does not define the MLM's outputs."""
    spec = config.spec
    defaults: dict[str, Any] = dict.fromkeys(spec.hf_dropout_keys, config.dropout) | spec.hf_fixed_config
    if spec.use_rope or spec.offset_positions:
        defaults |= {"bos_token_id": special_ids.cls, "eos_token_id": special_ids.sep}
    if spec.use_rope:
        defaults |= {"cls_token_id": special_ids.cls, "sep_token_id": special_ids.sep, "classifier_pooling": "mean"}
    kept = {name: value for name, value in (source_config or defaults).items() if name not in STORAGE_CONFIG_KEYS}

    derived = {"ffn_hidden_size": config.ffn_size, "norm_eps": config.eps}
    derived["max_positions"] = config.position_offset + config.max_positions
    hf_config = kept | {name: derived.get(key, getattr(config, key)) for key, name in spec.hf_config_keys.items()}
    hf_config |= {"dtype": "float32", "architectures": [spec.hf_class]}
    if "torch_dtype" in (source_config or {}):  # the name in transformers 4
        hf_config["torch_dtype"] = "float32"
    if not spec.use_rope:
        return hf_config
    return hf_config | {
        "local_attention": config.local_window or 128,
        "layer_types": [LOCAL if config.get_window_radius(layer) else GLOBAL for layer in range(config.n_layers)],
        "rope_parameters": {
            GLOBAL: {"rope_type": "default", "rope_theta": config.rope_theta},
            LOCAL: {"rope_type": "default", "rope_theta": config.local_rope_theta},
        },
        # transformers 4 and Text Embeddings Inference read these five in place of the two keys above.
        "global_attn_every_n_layers": _find_global_layer_period(config),
        "global_rope_theta": config.rope_theta,
        "local_rope_theta": config.local_rope_theta,
        "attention_dropout": kept.get("attention_dropout", 0.0),
        "initializer_cutoff_factor": kept.get("initializer_cutoff_factor", 2.0),
    }


def _find_global_layer_period(config: BERTConfig) -> int | None:
    """The n for which exactly layers 0, n, 2n... are global. Otherwise None, which transformers 4 rejects."""
    is_global = [config.get_window_radius(layer) is None for layer in range(config.n_layers)]
    period = [*is_global, True].index(True, 1)
    return period if is_global == [layer % period == 0 for layer in range(config.n_layers)] else None


def convert_config_from_hf(hf_config: dict[str, Any], directory: Path) -> BERTConfig:
    """Parse the config.json of `directory`, and raise UserError for unsupported settings."""
    archs = {spec.hf_fixed_config["model_type"]: arch for arch, spec in ARCHITECTURES.items()}
    if (arch := archs.get(hf_config.get("model_type"))) is None:
        raise UserError(f"{directory} is a {hf_config.get('model_type')} model; rampbert reads {', '.join(archs)}")
    spec = ARCHITECTURES[arch]
    # ModernBERT ignores position_embedding_type, which its relatives set to "absolute" or "sans_pos".
    position_config = {} if spec.use_rope else {"position_embedding_type": "absolute"}
    for name, value in (spec.hf_fixed_config | REQUIRED_HF_CONFIG | position_config).items():
        if hf_config.get(name, value) != value:
            raise UserError(f"{directory} has {name}={hf_config[name]}; rampbert supports only {value}")
    try:
        native_config: dict[str, Any] = {
            key: hf_config[name]
            for key, name in spec.hf_config_keys.items()
            if name in hf_config or key not in OPTIONAL_CONFIG_KEYS
        }
        native_config |= {"arch": arch, "dropout": hf_config.get(spec.hf_dropout_keys[0], 0.0)}
        if spec.use_rope:
            native_config |= _convert_attention_config(hf_config, directory)
    except KeyError as error:
        raise UserError(f"{directory / 'config.json'} lacks {error}") from None
    config = BERTConfig(**native_config)
    return replace(config, max_positions=config.max_positions - config.position_offset)


def _convert_attention_config(hf_config: dict[str, Any], directory: Path) -> dict[str, Any]:
    if "layer_types" in hf_config:
        pattern = "".join("L" if layer_type == LOCAL else "G" for layer_type in hf_config["layer_types"])
    else:  # as published, before transformers 5
        pattern = "G".ljust(hf_config["global_attn_every_n_layers"], "L")
    rope_parameters = hf_config.get("rope_parameters") or {
        GLOBAL: {"rope_theta": hf_config["global_rope_theta"]},
        LOCAL: {"rope_theta": hf_config["local_rope_theta"] or hf_config["global_rope_theta"]},
    }
    if any(rope.get("rope_type", "default") != "default" for rope in rope_parameters.values()):
        raise UserError(f"{directory} uses RoPE scaling, which rampbert does not support")
    return {
        "layer_pattern": pattern,
        "local_window": hf_config["local_attention"] if "L" in pattern else None,
        "rope_theta": rope_parameters[GLOBAL]["rope_theta"],
        "local_rope_theta": rope_parameters[LOCAL]["rope_theta"],
    }


def get_hf_parameter_names(name: str, arch: str) -> list[str]:
    """The hf parameters that the native parameter `name` concatenates; empty if it has no counterpart."""
    module, _, leaf = name.rpartition(".")
    layer_indices = re.findall(r"\d+", module)
    templates = ARCHITECTURES[arch].hf_modules.get(re.sub(r"\d+", "{}", module), [])
    return [f"{template.format(*layer_indices)}.{leaf}" for template in templates]


def normalize_hf_names(stored_names: Iterable[str], arch: str) -> dict[str, str]:
    """Map the names that the masked LM class gives its parameters to the `stored_names` of a checkpoint."""
    spec = ARCHITECTURES[arch]
    # The original BERT checkpoints name the LayerNorm parameters gamma and beta.
    names = {name.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias"): name for name in stored_names}
    if not any(name.startswith(spec.hf_prefix) for name in names):
        names = {spec.hf_prefix + name: stored_name for name, stored_name in names.items()}
    for leaf, tied_name in [("weight", "embeddings.tokens.weight"), ("bias", "head.bias")]:
        if stored_name := names.pop(f"{spec.hf_decoder}.{leaf}", None):
            names.setdefault(get_hf_parameter_names(tied_name, arch)[0], stored_name)
    return names


def is_encoder_parameter(hf_name: str, arch: str) -> bool:
    """Whether the hf parameter belongs to the embeddings, the blocks or the final norm, and not to a head or pooler."""
    spec, template = ARCHITECTURES[arch], re.sub(r"\.\d+\.", ".{}.", hf_name).rpartition(".")[0]
    return hf_name.startswith(spec.hf_prefix) and any(template in names for names in spec.hf_modules.values())
