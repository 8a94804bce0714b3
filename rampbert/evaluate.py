"""Use a trained model: score it on held-out data, and fill in masks."""

# `rampbert` imports this module eagerly, so that `rampbert.evaluate` is the function and not the module.
__lazy_modules__ = [
    "torch",
    "rampbert.checkpoint.migrations",
    "rampbert.checkpoint.run_directory",
    "rampbert.config",
    "rampbert.data.tokenizer",
    "rampbert.model.checksums",
    "rampbert.model.encoder",
    "rampbert.model.loading",
    "rampbert.model.quantization",
    "rampbert.eval_data",
    "rampbert.training.runtime",
    "rampbert.training.validation",
]

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch

from rampbert.checkpoint.migrations import read_checkpoint_metadata
from rampbert.checkpoint.run_directory import find_run_metadata
from rampbert.config import load_config
from rampbert.data.tokenizer import SpecialIds, find_special_tokens, load_tokenizer
from rampbert.eval_data import open_eval_data
from rampbert.model.checksums import STATE_FILENAME
from rampbert.model.encoder import BERT
from rampbert.model.loading import ModelClass, check_mlm_head, load_model, resolve_model_directory
from rampbert.model.quantization import WEIGHT_RANGES, apply_fake_quantization, is_quantized_at, read_weight_dtype
from rampbert.training.runtime import resolve_runtime
from rampbert.training.validation import compute_eval_metrics, count_eval_sequences
from rampbert.utils.display import Report
from rampbert.utils.errors import UserError
from rampbert.utils.filesystem import PathLike
from rampbert.utils.paths import Paths

TOKENS_PER_BATCH = {"cpu": 4096, "cuda": 16_384}


def evaluate(
    source: PathLike,
    data: Paths | None = None,
    *,
    part: str = "val",
    seq_len: int | None = None,
    max_seqs: int | None = None,
    device: str = "auto",
    precision: str | None = None,
    text_column: str | None = None,
    quantize: str = "auto",
    model: "ModelClass | None" = None,
) -> Report:
    """The loss and accuracy at the fixed 15% mask. For a run, the defaults repeat its own validation.

    `data` is text or shards. Unless the split `part` is "train", documents that the run trained on are left out of it.
    `quantize` is "int8", "int4", "none", or "auto" for that of the run or the export. `model` builds a custom
    architecture from a BERTConfig.
    """
    if part not in ("train", "val", "test"):
        raise UserError(f"part must be train, val or test, not {part!r}")
    model_directory = resolve_model_directory(source)
    check_mlm_head(model_directory, source)
    metadata = find_run_metadata(model_directory)
    options = {"train.seq_len": seq_len, "run.max_val_seqs": max_seqs, "run.precision": precision}
    overrides = {name: value for name, value in options.items() if value is not None}
    overrides |= {"run.device": device, "run.compile": False, "run.kernels": "torch"}
    config = load_config(load_config(None, metadata and metadata["config"]), overrides)
    if config.run.precision == "fp8":  # which applies to training steps only, and not every GPU has
        config.run.precision = "bf16"
    runtime, seq_len = resolve_runtime(config.run), config.train.seq_len
    with (
        _open_model(model_directory, model, seq_len, quantize) as (instance, weight_dtype),
        open_eval_data(model_directory, config, data, part, text_column) as (datasets, counts),
    ):
        batch_size = max(1, TOKENS_PER_BATCH[runtime.device.type] // seq_len)
        metrics = compute_eval_metrics(instance.to(runtime.device), datasets, batch_size, runtime, part)
    quantization = {"quantization": weight_dtype} if weight_dtype else {}
    return Report(metrics, sequences=count_eval_sequences(datasets), seq_len=seq_len, **counts, **quantization)


def fill(
    source: PathLike, text: str, top_k: int = 5, *, model: "ModelClass | None" = None
) -> list[list[dict[str, Any]]]:
    """For each [MASK] in `text`, the `top_k` most probable tokens, each with its `token`, `id` and `probability`."""
    model_directory = resolve_model_directory(source)
    tokenizer = load_tokenizer(model_directory)
    special = SpecialIds.from_tokenizer(tokenizer)
    text = text.replace("[MASK]", find_special_tokens(tokenizer)["mask"])
    input_ids = torch.tensor([special.cls, *tokenizer.encode(text, add_special_tokens=False).ids, special.sep])
    positions = (input_ids == special.mask).nonzero().T
    if not positions.numel():
        raise UserError("the text has no [MASK] to fill")
    if top_k < 1:
        raise UserError(f"--top-k must be at least 1, not {top_k}")
    check_mlm_head(model_directory, source)
    with _open_model(model_directory, model, len(input_ids)) as (instance, _), torch.no_grad():
        logits = instance(input_ids[None], positions=positions)[0]
    top = logits.softmax(-1).topk(min(top_k, logits.size(-1)))
    return [
        [
            {
                "token": tokenizer.decode([index], skip_special_tokens=False).strip(),
                "id": index,
                "probability": probability,
            }
            for probability, index in zip(probabilities, indices, strict=True)
        ]
        for probabilities, indices in zip(top.values.tolist(), top.indices.tolist(), strict=True)
    ]


@contextmanager
def _open_model(
    directory: Path, model_class: "ModelClass | None", length: int, quantize: str = "auto"
) -> Iterator[tuple["BERT", str | None]]:
    """Yield the model, for inputs of `length` tokens, and the weight dtype that it is quantized to."""
    if quantize not in ("auto", "none", *WEIGHT_RANGES):
        raise UserError(f"quantize must be auto, none, {' or '.join(WEIGHT_RANGES)}, not {quantize!r}")
    stored_dtype = read_weight_dtype(directory)
    if stored_dtype and quantize not in ("auto", stored_dtype):
        raise UserError(
            f"{directory} is already quantized to {stored_dtype}, which conflicts with --quantize {quantize}"
        )
    weight_dtype = None if quantize == "none" else quantize
    if quantize == "auto":
        weight_dtype = stored_dtype or _find_run_quantization(directory)
    model = load_model(directory, model_class or BERT)
    if length > model.config.max_input_length:
        raise UserError(f"the input has {length} tokens, and this model takes at most {model.config.max_input_length}")
    # An export's weights are rounded already, and rounding them again would change their scales.
    with apply_fake_quantization(model, None if stored_dtype else weight_dtype) if weight_dtype else nullcontext():
        yield model, weight_dtype


def _find_run_quantization(directory: Path) -> str | None:
    """The weight dtype with which a run validated this final/ or checkpoint."""
    metadata, budget_fraction = find_run_metadata(directory), 1.0
    train = load_config(None, metadata and metadata["config"]).train
    if train.quantization and (directory / STATE_FILENAME).is_file():
        budget_fraction = read_checkpoint_metadata(directory)["components"]["schedule"]["budget_fraction"]
    return train.quantization if is_quantized_at(budget_fraction, train.quantization_frac) else None
