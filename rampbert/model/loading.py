"""Load a model from a run, a checkpoint, a model directory or the Hub."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from rampbert.data.tokenizer import SpecialIds, load_tokenizer, resolve_tokenizer_path
from rampbert.model.checksums import verify_checksums
from rampbert.model.encoder import BERT, BERTConfig, ModelSource
from rampbert.model.equivalence import find_difference_from_transformers
from rampbert.model.hf_conversion import (
    convert_config_from_hf,
    get_hf_parameter_names,
    is_encoder_parameter,
    normalize_hf_names,
)
from rampbert.model.hf_export import CUSTOM_MODEL_TYPE, TOKENIZER_FILENAMES, WEIGHTS_FILENAME
from rampbert.model.quantization import dequantize_weights
from rampbert.utils.errors import UserError
from rampbert.utils.filesystem import PathLike, read_json
from rampbert.utils.hub import DownloadError, download_file, is_hub_name, resolve_local_or_hub_path
from rampbert.utils.logging import log_info
from rampbert.utils.run_layout import RunLayout
from rampbert.utils.shard_files import ShardReader

type ModelClass = Callable[[BERTConfig], BERT]

# In a sharded checkpoint, this directory replaces the weights file. Its tensors have the native names, and those of
# `ModelSource.extra_weights` have the prefix.
WEIGHT_SHARDS_NAME, EXTRA_WEIGHT_PREFIX = "model_shards", "extra/"
# They give an embedding model its pooling, normalization and prompts.
SENTENCE_TRANSFORMERS_FILENAMES = (
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    "1_Pooling/config.json",
)
WEIGHTLESS_MODULE_PATHS = ("", "1_Pooling", "2_Normalize")  # in modules.json; "" is the encoder


def load_model(source: PathLike, model: ModelClass = BERT, **changes: Any) -> BERT:
    """Load a run, a checkpoint, a model directory or a Hub name: in fp32 on the CPU, in eval mode.

    `model` builds the module from a BERTConfig, and `changes` replace fields of that config. If the source has no MLM
    head, that of the result is newly initialized.
    """
    directory = resolve_model_directory(source)
    saved_config = read_json(directory / "config.json")
    needs_custom_class = saved_config.get("model_type") == CUSTOM_MODEL_TYPE and model is BERT
    if needs_custom_class and (class_name := saved_config["class"]) != BERT.__name__:
        raise UserError(
            f"{directory} is a custom architecture; pass its class, as --model-class MODULE:{class_name} or as "
            f"load_model(path, model={class_name})"
        )
    with torch.random.fork_rng(devices=[]):
        with _SkipInitMode() if model is BERT else nullcontext():
            instance = model(replace(read_model_config(directory), **changes))
        if model is BERT and not has_mlm_head(directory):
            nn.init.normal_(instance.head.dense.weight, std=instance.config.init_std)
    if needs_custom_class or "difference" in saved_config:  # its outputs differed from those of transformers
        special_ids = SpecialIds.from_tokenizer(load_tokenizer(directory))
        if find_difference_from_transformers(instance, special_ids) is None:
            raise UserError(
                f"{directory} was trained with a modified BERT, and this one is unmodified; restore the change, or "
                "pass the class or function that builds it: for that of model.py, --model-class model:BERT or "
                "load_model(path, model=model.BERT)"
            )
    instance.load_state_dict(read_weights(directory, instance))
    instance.source = read_model_source(directory, instance.config)
    return instance.eval()


class _SkipInitMode(TorchFunctionMode):
    """Skips the random initialization of weights that will be overwritten: it takes longer than reading them."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (nn.init.normal_, nn.init.kaiming_uniform_):
            return None
        return func(*args, **kwargs or {})


def read_model_config(directory: Path) -> BERTConfig:
    """Parse config.json, in the `transformers` format or the native one of a custom architecture."""
    saved_config = read_json(directory / "config.json")
    is_custom = saved_config.get("model_type") == CUSTOM_MODEL_TYPE
    return BERTConfig(**saved_config["config"]) if is_custom else convert_config_from_hf(saved_config, directory)


def read_tensors(directory: Path) -> dict[str, Tensor]:
    """Verify the checksums of the directory, and read its weights under their stored names."""
    verify_checksums(directory, [WEIGHTS_FILENAME, WEIGHT_SHARDS_NAME, "config.json", "tokenizer.json"])
    with _report_read_errors(directory):
        if _is_sharded(directory):
            return ShardReader(directory / WEIGHT_SHARDS_NAME).read_whole()
        return dequantize_weights(load_file(directory / WEIGHTS_FILENAME), directory)


@contextmanager
def _report_read_errors(directory: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        verify_checksums(directory, [WEIGHTS_FILENAME, WEIGHT_SHARDS_NAME])  # names the cause, for a checkpoint
        raise UserError(
            f"cannot read {directory / WEIGHTS_FILENAME} (only safetensors is supported): {error}"
        ) from None


def _is_custom(directory: Path) -> bool:
    return read_json(directory / "config.json").get("model_type") == CUSTOM_MODEL_TYPE


def _is_sharded(directory: Path) -> bool:
    return (directory / WEIGHT_SHARDS_NAME).is_dir()


def has_mlm_head(directory: Path) -> bool:
    """False for a base model, an embedding model or a classifier. Reads only the header of the weights file."""
    if _is_custom(directory) or _is_sharded(directory):
        return True
    arch = read_model_config(directory).arch
    with _report_read_errors(directory), safe_open(directory / WEIGHTS_FILENAME, "pt") as file:
        return get_hf_parameter_names("head.bias", arch)[0] in normalize_hf_names(file.keys(), arch)


def check_mlm_head(directory: Path, source: PathLike) -> None:
    """Raise UserError if the model `source`, which is in `directory`, cannot predict tokens."""
    if not has_mlm_head(directory):
        raise UserError(
            f"{source} has no MLM head, so it cannot predict tokens; train one with --model.init_from={source}"
        )


def read_model_source(directory: Path, config: BERTConfig) -> ModelSource:
    """Read what the exports of a model with `config` keep of the `directory` from which it takes its weights."""
    stored_config, files = read_model_config(directory), _read_kept_files(directory)
    advertised_length = json.loads(files.get("tokenizer_config.json", "{}")).get("model_max_length")
    trained_length: int | None = stored_config.max_positions
    if isinstance(advertised_length, int):
        trained_length = min(advertised_length, stored_config.max_positions)
    if (config.rope_theta, config.local_rope_theta) != (stored_config.rope_theta, stored_config.local_rope_theta):
        trained_length = None  # no position has been trained with the new frequencies
    if _is_custom(directory):
        return ModelSource(files=files, trained_length=trained_length)

    has_head, hf_config = has_mlm_head(directory), read_json(directory / "config.json")
    hf_config.pop("quantization_config", None)  # the weights are dequantized when they are read
    return ModelSource(
        hf_config, _read_extra_weights(directory, stored_config, has_head), files, has_head, trained_length
    )


def _read_extra_weights(directory: Path, config: BERTConfig, has_head: bool) -> dict[str, Tensor]:
    if _is_sharded(directory):
        reader = ShardReader(directory / WEIGHT_SHARDS_NAME)
        weights = reader.read_whole(name for name in reader.templates if name.startswith(EXTRA_WEIGHT_PREFIX))
        return {name.removeprefix(EXTRA_WEIGHT_PREFIX): tensor for name, tensor in weights.items()}
    head_modules = [names[0] for module, names in config.spec.hf_modules.items() if module.startswith("head")]
    with safe_open(directory / WEIGHTS_FILENAME, "pt") as file:
        return {
            name: file.get_tensor(stored_name).to(torch.float32, copy=True)
            for name, stored_name in normalize_hf_names(file.keys(), config.arch).items()
            if name.endswith((".weight", ".bias"))
            and not is_encoder_parameter(name, config.arch)
            and not (has_head and name.rpartition(".")[0] in head_modules)
        }


def _read_kept_files(directory: Path) -> dict[str, bytes]:
    names = [name for name in (*TOKENIZER_FILENAMES, *SENTENCE_TRANSFORMERS_FILENAMES) if (directory / name).is_file()]
    if "tokenizer_config.json" in names:
        read_json(directory / "tokenizer_config.json")  # names the file if it is invalid
    if "modules.json" in names and not _has_only_weightless_modules(directory / "modules.json"):
        log_info(
            f"{directory} has other sentence-transformers modules than pooling and normalization; exports omit all"
        )
        names = [name for name in names if name in TOKENIZER_FILENAMES]
    return {name: (directory / name).read_bytes() for name in names}


def _has_only_weightless_modules(path: Path) -> bool:
    try:
        return all(module["path"] in WEIGHTLESS_MODULE_PATHS for module in json.loads(path.read_bytes()))
    except (ValueError, TypeError, KeyError) as error:
        raise UserError(f"{path} is not a list of sentence-transformers modules: {error!r}") from None


def update_model_source(model: BERT, directory: Path | None, seq_len: int) -> None:
    """Set `model.source` for a run at `seq_len` that starts from the weights in `directory`, or else from its own."""
    source = read_model_source(directory, model.config) if directory else model.source
    model.source = replace(source, trained_length=max(source.trained_length or 0, seq_len))


def read_weights(directory: Path, model: BERT, allow_missing: bool = False) -> dict[str, Tensor]:
    """Read a native state dict that matches `model`.

    If the directory has no MLM head, the model's own is left as it is. With `allow_missing`, so is any missing weight.
    """
    stored, has_head = read_tensors(directory), has_mlm_head(directory)
    if not (has_native_names := _is_custom(directory) or _is_sharded(directory)):
        stored = {name: stored[key] for name, key in normalize_hf_names(stored, model.config.arch).items()}
    weights, missing_names = {}, []
    for name, current in model.state_dict().items():
        keys = [name] if has_native_names else get_hf_parameter_names(name, model.config.arch)
        if name.startswith("head.") and not has_head:
            weights[name] = current
        elif keys and all(key in stored for key in keys):
            weights[name] = stored[keys[0]] if len(keys) == 1 else torch.cat([stored[key] for key in keys])
        elif allow_missing:
            weights[name] = current
            missing_names.append(name)
        else:
            check_weight_shape(directory, [*keys, name][0], None, current)
        check_weight_shape(directory, name, weights[name], current)
    if missing_names:
        log_info(
            f"{len(missing_names)} weights not in {directory} are newly initialized: {', '.join(missing_names):.200}"
        )
    return weights


def check_weight_shape(directory: Path, name: str, stored: Tensor | None, expected: Tensor) -> None:
    if stored is None:
        raise UserError(f"{directory} is not an encoder of this shape: it lacks {name}")
    if stored.shape != expected.shape:
        raise UserError(
            f"{directory}: {name} has shape {list(stored.shape)}, but the model expects {list(expected.shape)}"
        )


def resolve_model_directory(source: PathLike) -> Path:
    """The directory with the weights. For a run it is final/, or else the latest checkpoint. Downloads a Hub model."""
    path = resolve_local_or_hub_path(source, "config.json")
    layout = RunLayout(path)
    for directory in (layout.final_directory, path, *reversed(layout.list_checkpoints().values())):
        if (directory / "config.json").is_file():
            read_model_config(directory)  # rejects an unsupported architecture before downloading its weights
            if is_hub_name(source):
                resolve_local_or_hub_path(source, WEIGHTS_FILENAME)
                resolve_tokenizer_path(source)
                _download_optional_files(str(source))
            return directory
    raise UserError(f"{path} contains no model: it has no config.json, final/ or checkpoints")


@cache
def _download_optional_files(model_name: str) -> None:
    def try_download(filename: str) -> bool:
        with suppress(DownloadError):
            return download_file(model_name, filename).is_file()
        return False

    is_embedding_model = try_download("modules.json")
    for filename in TOKENIZER_FILENAMES + (SENTENCE_TRANSFORMERS_FILENAMES if is_embedding_model else ()):
        try_download(filename)
