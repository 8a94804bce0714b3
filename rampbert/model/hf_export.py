"""Write a model as a directory that `transformers` loads."""

import json
from dataclasses import fields
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import save_file
from tokenizers import Tokenizer
from torch import Tensor

from rampbert.data.tokenizer import SpecialIds, find_special_tokens, is_same_tokenizer
from rampbert.model.encoder import BERT, BERTConfig
from rampbert.model.equivalence import find_difference_from_transformers
from rampbert.model.hf_conversion import convert_config_to_hf, convert_weights_to_hf, is_encoder_parameter
from rampbert.model.model_card import MODEL_CARD_FILENAME
from rampbert.utils.errors import UserError
from rampbert.utils.filesystem import PathLike, create_directory_atomically, write_json, write_text
from rampbert.utils.logging import log_info

WEIGHTS_FILENAME = "model.safetensors"
TOKENIZER_FILENAMES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json")
# A task head is dropped from an export with an MLM head, because it was fitted to the encoder before training.
PRETRAINED_MODULES = ("pooler.dense.", "cls.seq_relationship.")

# The model_type of a modified architecture: transformers rejects it, instead of silently running the unmodified one.
CUSTOM_MODEL_TYPE = "rampbert-custom"


class Exporter:
    """Writes a model's weights, at any point of its training, as a directory that `transformers` loads.

    The config, the pooler and the tokenizer's files come from `model.source`. With `include_head` false, the MLM head
    is omitted, and the source's own class and task head are kept.
    """

    def __init__(self, model: BERT, tokenizer: Tokenizer, card: str = "", include_head: bool = True) -> None:
        self.arch, self.prefix, self.source = model.config.arch, model.config.spec.hf_prefix, model.source
        self.card, self.include_head, special_ids = card, include_head, SpecialIds.from_tokenizer(tokenizer)
        self.config = convert_config_to_hf(model.config, special_ids, self.source.hf_config)
        if not include_head:
            self.config["architectures"] = self.source.hf_config.get("architectures")
            self.card = card.replace("pipeline_tag: fill-mask\n", "")
        difference = find_difference_from_transformers(model, special_ids)
        self.is_hf_compatible = difference is None
        if not self.is_hf_compatible:
            log_info(f"the model is saved as {CUSTOM_MODEL_TYPE}, which transformers does not load: {difference}")
            native_config = {field.name: getattr(model.config, field.name) for field in fields(BERTConfig)}
            self.config = {"model_type": CUSTOM_MODEL_TYPE, "class": type(model).__name__, "config": native_config}
            self.config["difference"] = difference
            self.card = ""
        self.tokenizer_files, self.tokenizer_config = _describe_tokenizer(model, tokenizer)

    def export(self, weights: dict[str, Tensor], out: Path) -> None:
        """Create the model directory `out` atomically, from the native state dict `weights`."""
        try:
            with create_directory_atomically(out) as temporary_directory:
                self.write(weights, temporary_directory)
        except SafetensorError as error:
            raise UserError(f"cannot write {out}: {error}") from None

    def write(self, weights: dict[str, Tensor], directory: Path) -> None:
        """Write the weights, config, tokenizer and model card into an existing directory."""
        if self.is_hf_compatible:
            save_weights(self.convert_weights(weights), directory)
        else:
            save_weights({name: tensor.clone() for name, tensor in weights.items()}, directory)
        self.write_metadata(directory)

    def write_metadata(self, directory: Path) -> None:
        """Write every file but the weights."""
        if self.is_hf_compatible:
            _write_files(
                {name: self.source.files[name] for name in self.source.files if name not in TOKENIZER_FILENAMES},
                directory,
            )
        write_json(directory / "config.json", self.config)
        self.write_tokenizer(directory)
        if self.card:
            write_text(directory / MODEL_CARD_FILENAME, self.card)

    def convert_weights(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """The tensors of the weights file, from the native state dict `weights`."""
        converted, extra_weights = convert_weights_to_hf(weights, self.arch), self.source.extra_weights
        if self.include_head:
            return converted | {
                name: tensor
                for name, tensor in extra_weights.items()
                if name.removeprefix(self.prefix).startswith(PRETRAINED_MODULES)
            }
        converted = extra_weights | {
            name: converted[name] for name in converted if is_encoder_parameter(name, self.arch)
        }
        is_base_model = all(name.startswith(self.prefix) for name in converted)
        return {name.removeprefix(self.prefix if is_base_model else ""): tensor for name, tensor in converted.items()}

    def write_tokenizer(self, directory: Path) -> None:
        """Write the files that AutoTokenizer loads."""
        _write_files(self.tokenizer_files, directory)
        write_json(directory / "tokenizer_config.json", self.tokenizer_config)


def _describe_tokenizer(model: BERT, tokenizer: Tokenizer) -> tuple[dict[str, bytes], dict[str, Any]]:
    """The tokenizer's files by name, and its tokenizer_config.json: those of the source, if they define `tokenizer`."""
    files = {name: content for name, content in model.source.files.items() if name in TOKENIZER_FILENAMES}
    settings = json.loads(files.pop("tokenizer_config.json", "{}"))
    has_standard_files = settings and "auto_map" not in settings and "tokenizer.json" in files
    if not (has_standard_files and is_same_tokenizer(tokenizer, files["tokenizer.json"])):
        files = {"tokenizer.json": tokenizer.to_str().encode()}
        token_type_inputs = ["token_type_ids"] if model.config.takes_token_type_ids else []
        settings = {
            # The generic class loads tokenizer.json unchanged; BertTokenizer would override its casing.
            "tokenizer_class": "PreTrainedTokenizerFast",
            "model_input_names": ["input_ids", *token_type_inputs, "attention_mask"],
            **{f"{role}_token": name for role, name in find_special_tokens(tokenizer).items()},
        }
    max_length = min(model.source.trained_length or model.config.max_positions, model.config.max_input_length)
    return files, settings | {"model_max_length": max_length}


def _write_files(files: dict[str, bytes], directory: Path) -> None:
    for name, content in files.items():
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).write_bytes(content)


def save_weights(weights: dict[str, Tensor], directory: Path) -> None:
    """Write the safetensors file, with the metadata that `transformers` requires."""
    save_file(weights, directory / WEIGHTS_FILENAME, metadata={"format": "pt"})


def export_model(model: BERT, tokenizer: Tokenizer, out: PathLike, card: str = "") -> None:
    """Export the model's current weights to the new directory `out`. `card` is the text of its model card."""
    is_head_trained = model.source.has_mlm_head or bool(model.head.bias.any())  # a new head's bias is zero
    Exporter(model, tokenizer, card, include_head=is_head_trained).export(model.state_dict(), Path(out))
