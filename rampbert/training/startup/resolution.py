"""Resolve a config against its data, its parent model and the machine. Nothing changes the config afterwards."""

import os
from dataclasses import asdict, replace
from pathlib import Path

from tokenizers import Tokenizer

from rampbert.config import Config, TrainConfig
from rampbert.config.derived import derive_defaults
from rampbert.config.schema import get_world_size
from rampbert.data.checks import check_training_data
from rampbert.data.corpus import Corpus, PinnedPreprocessing, list_shards, open_corpus
from rampbert.data.mixing import count_sequences
from rampbert.data.tokenizer import SpecialIds, compute_tokenizer_fingerprint, get_vocab_size, load_tokenizer
from rampbert.distributed.context import DistributedContext
from rampbert.distributed.layout import ParallelLayout, check_layout_divides_model, check_layout_options
from rampbert.model.encoder import BERTConfig
from rampbert.model.flops import count_flops_per_token, count_matrix_parameters
from rampbert.model.loading import read_model_config, resolve_model_directory
from rampbert.training.runtime import Runtime
from rampbert.training.schedule import Schedule, create_schedule
from rampbert.training.schedule.batch_sizes import BatchSizeFunction
from rampbert.training.startup.branching import (
    check_branch,
    check_validation_is_unseen,
    find_branch_checkpoint,
    inherit_architecture,
    inherit_data,
)
from rampbert.utils.errors import UserError, require_package

# These convert `train.max_minutes` to tokens for the derived defaults, which an error of a few times barely changes.
NOMINAL_FLOPS_PER_SECOND = {"cpu": 5e10, "cuda": 1e14}
MAX_TOKENS_PER_SECOND = 2e6  # a small model is bound by its kernel launches
INHERITED_MODEL_FIELDS = "vocab_size", "norm_eps", "type_vocab_size"
MAX_UNCOMPILED_ADAPTATION_SECONDS = 600  # at the nominal speed; compiling a published model takes a minute or two


def resolve_config(
    config: Config,
    runtime: Runtime,
    resume_point: PinnedPreprocessing | None = None,
    get_batch_size_schedule: BatchSizeFunction | None = None,
) -> tuple[Config, BERTConfig, Corpus, Schedule]:
    """Return a new config with every derived value filled in, and the model config, data and schedule that follow.

    Cheap checks come first, then any download or data preparation. A resumed run reads nothing from its parent.
    """
    distributed, data, pinned_preprocessing = runtime.distributed, config.data, resume_point
    check_options(config, distributed.layout, is_first_start=not resume_point)
    pretrained = _find_pretrained_model(config, distributed, resume_point)
    parent = find_branch_checkpoint(config.run.branch_from) if config.run.branch_from and not resume_point else None
    if not resume_point and (model_directory := parent or pretrained):
        data, pinned_preprocessing = inherit_data(data, model_directory)

    corpus_config = replace(data, tokenizer=str(pretrained)) if pretrained else data
    if resume_point and data.tokenizer and not Path(data.tokenizer).expanduser().exists():  # moved, or on the Hub
        corpus_config = replace(data, tokenizer=str(resume_point.model_directory))
    if distributed.world_size > 1:  # rank 0 prepares, and the other ranks then find the result in the cache
        distributed.run_on_rank_zero(lambda: open_corpus(corpus_config, pinned_preprocessing).mix, prepares_data=True)
    corpus = open_corpus(corpus_config, pinned_preprocessing)
    model_config = create_model_config(config, corpus.tokenizer, pretrained)
    if config.run.branch_from and (weights_directory := resume_point.model_directory if resume_point else parent):
        stored = read_model_config(weights_directory)  # what a published ancestor set, and no key can
        model_config = replace(model_config, **{name: getattr(stored, name) for name in INHERITED_MODEL_FIELDS})
    check_layout_divides_model(distributed.layout, model_config)
    given_model_keys = config.model.given_keys
    config = replace(config, model=config.model.with_architecture_of(model_config), data=data)
    if config.train.auto_keys:
        config = derive_defaults(config, _estimate_token_budget(config.train, model_config, corpus, runtime))
    schedule = create_schedule(config.train, corpus.mix, get_batch_size_schedule)
    config = replace(
        config,
        train=replace(config.train, total_microbatches=schedule.total_microbatches),
        run=replace(config.run, precision=runtime.precision),
    )

    has_val_interval = config.run.val_interval or config.run.val_interval_tokens
    if config.train.early_stop_patience and not (has_val_interval and list_shards(corpus.mix, "val")):
        raise UserError("train.early_stop_patience needs validation data and a run.val_interval")
    if not resume_point:
        check_training_data(corpus, data, config.train)
    if parent:
        check_branch(config, corpus.tokenizer, parent, given_model_keys)
    if not resume_point and (parent_model := parent or pretrained):
        distributed.run_on_rank_zero(lambda: check_validation_is_unseen(corpus, parent_model), prepares_data=True)
    return config, model_config, corpus, schedule


def skip_compilation_if_brief(config: Config, model: BERTConfig, schedule: Schedule, runtime: Runtime) -> Runtime:
    """With `run.compile` null, an adaptation too short to repay compiling runs uncompiled."""
    flops = schedule.batch_sizes.sequence_count * config.train.seq_len * count_flops_per_token(model, config.train)
    seconds = flops / (NOMINAL_FLOPS_PER_SECOND[runtime.device.type] * runtime.distributed.world_size)
    is_brief = config.model.init_from and config.run.compile is None and seconds <= MAX_UNCOMPILED_ADAPTATION_SECONDS
    return replace(runtime, compiled=False) if is_brief else runtime


def check_options(config: Config, layout: ParallelLayout, is_first_start: bool = True) -> None:
    """Reject options that need a missing package, or that conflict in this layout."""
    train, data_parallel_size = config.train, layout.data_size
    check_layout_options(layout, config)
    if not config.model.init_from:  # whose sizes are checked once they are known
        check_layout_divides_model(layout, BERTConfig(**asdict(config.model)))
    if train.eight_bit:
        require_package("bitsandbytes", "train.eight_bit")
    if train.quantization:
        require_package("torchao", "train.quantization")
        if config.run.precision == "fp8":
            raise UserError("train.quantization conflicts with run.precision=fp8, which quantizes the same matmuls")
        if train.early_stop_patience and train.quantization_frac < 1:
            raise UserError(
                "train.early_stop_patience could select a step before quantization starts; unset it, or set "
                "train.quantization_frac=1"
            )
    elif train.quantization_frac < 1:
        raise UserError("train.quantization_frac has no effect without train.quantization")
    if config.run.use_wandb:
        require_package("wandb", "run.use_wandb")
    local_size = train.per_device_batch_size
    if is_first_start and local_size and local_size * data_parallel_size != train.micro_batch_size:
        raise UserError(
            f"train.per_device_batch_size ({local_size}) on {data_parallel_size} rank(s) conflicts with "
            f"train.micro_batch_size ({train.micro_batch_size}); set one of them to null"
        )
    replace(train, per_device_batch_size=None)  # validates the global micro-batch size against max_batch_size


def create_model_config(config: Config, tokenizer: Tokenizer | None, pretrained: Path | None) -> BERTConfig:
    """From the `pretrained` model directory, or else from the config. With no tokenizer, `data.vocab_size` applies."""
    vocab_size = get_vocab_size(tokenizer) if tokenizer else config.data.vocab_size
    if pretrained:
        model = inherit_architecture(config.model, read_model_config(pretrained))
        if tokenizer and vocab_size > model.vocab_size:
            raise UserError(
                f"{config.model.init_from} has {model.vocab_size:,} embeddings, and {vocab_size:,} token ids"
            )
    else:
        pad_id = SpecialIds.from_tokenizer(tokenizer).pad if tokenizer else 0
        model = BERTConfig(**asdict(config.model), vocab_size=vocab_size, pad_id=pad_id)
    return replace(model, max_positions=max(model.max_positions, config.train.seq_len))


def check_weights_fit_in_memory(model: BERTConfig) -> None:
    """Otherwise the operating system would kill the process during initialization, with no message."""
    weight_bytes = 4 * count_matrix_parameters(model)
    if weight_bytes > (memory_bytes := os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")):
        raise UserError(
            f"the weights need {weight_bytes / 1e9:,.0f} GB, and this machine has {memory_bytes / 1e9:,.0f} GB; lower "
            "model.n_layers, model.d_model or model.ffn_hidden_size"
        )


def _estimate_token_budget(train: TrainConfig, model: BERTConfig, corpus: Corpus, runtime: Runtime) -> float:
    """The smallest budget, in tokens. One in steps depends on the batch size, so alone it counts as one epoch."""
    epoch_tokens = sum(count_sequences(corpus.mix, train).values()) * train.seq_len
    flops_per_second = NOMINAL_FLOPS_PER_SECOND[runtime.device.type] * get_world_size()
    tokens_per_second = min(flops_per_second / count_flops_per_token(model, train), MAX_TOKENS_PER_SECOND)
    budgets = [
        train.max_tokens,
        train.epochs and train.epochs * epoch_tokens,
        train.max_minutes and 60 * train.max_minutes * tokens_per_second,
    ]
    return min(filter(None, budgets), default=epoch_tokens)


def _find_pretrained_model(
    config: Config, distributed: DistributedContext, resume_point: PinnedPreprocessing | None
) -> Path | None:
    """The model directory that gives `model.init_from` its architecture and tokenizer."""
    if not (source := config.model.init_from):
        return None
    if resume_point:
        return resume_point.model_directory
    directory = distributed.run_on_rank_zero(lambda: resolve_model_directory(source))
    directory = directory if directory.exists() else resolve_model_directory(source)  # each node has its own Hub cache
    if name := config.data.tokenizer:
        fingerprints = {compute_tokenizer_fingerprint(load_tokenizer(path)) for path in (name, directory)}
        if len(fingerprints) > 1:
            raise UserError(f"data.tokenizer ({name}) is not the tokenizer of model.init_from ({source})")
    if config.train.seq_len > (
        max_length := inherit_architecture(config.model, read_model_config(directory)).max_input_length
    ):
        raise UserError(f"{source} has {max_length} positions, fewer than train.seq_len ({config.train.seq_len})")
    return directory
