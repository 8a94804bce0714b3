"""`prepare`, `inspect` and `export`, with the arguments of their commands. Only `export` imports torch."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rampbert.config import DataConfig
from rampbert.config.schema import PREPROCESSING_KEYS
from rampbert.utils.display import Report
from rampbert.utils.errors import UserError, require_package
from rampbert.utils.filesystem import PathLike, check_directory_empty, create_directory_atomically
from rampbert.utils.paths import Paths

if TYPE_CHECKING:
    from rampbert.model.loading import ModelClass


def prepare(sources: Paths, out: PathLike, **options: Any) -> Report:
    """Turn text into the prepared directory `out`. `options` are keys of the config's `data` section."""
    from rampbert.data.preprocessing.prepare import prepare_directory

    if unknown_options := set(options) - {"tokenizer", "max_unknown_fraction", *PREPROCESSING_KEYS}:
        raise UserError(f"prepare has no option {min(unknown_options)}")
    if options.get("tokenizer") and ("vocab_size" in options or "tokenizer_type" in options):
        raise UserError("--vocab-size and --tokenizer-type describe a tokenizer to train, not a given --tokenizer")
    manifest = prepare_directory(
        DataConfig(
            sources=[os.fspath(name) for name in ([sources] if isinstance(sources, str | os.PathLike) else sources)],
            **options,
        ),
        Path(out).expanduser(),
    )
    manifest["skipped_files"] = len(manifest["skipped_files"])
    totals = {name: sum(split[name] for split in manifest["parts"].values()) for name in ("documents", "tokens")}
    names = ("vocab_size", "dtype", "skipped_files", "skipped_records", "duplicates", "unknown_share", "parts")
    return Report({"folder": str(out)} | totals | {name: manifest[name] for name in names})


def inspect(path: PathLike, tokenizer: str | None = None) -> Report:
    """The formats, counts and decoded samples of a prepared directory or of other shards."""
    from rampbert.data.inspection import inspect_shards

    return Report(inspect_shards(Path(path).expanduser(), tokenizer))


def export(source: PathLike, out: PathLike, *, quantize: str | None = None, model: "ModelClass | None" = None) -> None:
    """Write the model of a run, a checkpoint, a model directory or a Hub name to the new directory `out`.

    `quantize` is the weights' dtype, "int8" or "int4". `model` builds a custom architecture from a BERTConfig.
    """
    from rampbert.data.tokenizer import load_tokenizer
    from rampbert.model.encoder import BERT
    from rampbert.model.hf_export import export_model
    from rampbert.model.loading import load_model, resolve_model_directory
    from rampbert.model.model_card import read_model_card
    from rampbert.model.quantization import WEIGHT_RANGES, quantize_directory, read_weight_dtype

    if quantize is not None:
        if quantize not in WEIGHT_RANGES:
            raise UserError(f"quantize must be {' or '.join(WEIGHT_RANGES)}, not {quantize!r}")
        require_package("torchao", "--quantize")
    check_directory_empty(output_directory := Path(out).expanduser())
    directory = resolve_model_directory(source)
    if stored_dtype := read_weight_dtype(directory):
        raise UserError(f"{directory} is already quantized to {stored_dtype}; export its fp32 source")

    instance, tokenizer = load_model(directory, model or BERT), load_tokenizer(directory)
    with create_directory_atomically(output_directory) as temporary_directory:
        export_model(instance, tokenizer, temporary_directory, read_model_card(directory))
        if quantize:
            quantize_directory(temporary_directory, quantize)
