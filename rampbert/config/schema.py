"""Every config key: its type, default, bounds and meaning. `make docs` writes docs/config.md from this file."""

import html
import os
from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import Any, Literal, Self

import yaml

from rampbert.config.fields import ConfigSection, config_field
from rampbert.utils.errors import UserError

MAX_BATCH = 1 << 20
MAX_HIDDEN_SIZE = 1 << 16
MAX_SEQ_LEN = 1 << 20
UNBOUNDED_SEQUENCE_COUNT = 1 << 48  # the budget of a run that only `train.max_minutes` ends
mutable_field = partial(config_field, mutable_on_resume=True)  # a key that may change when a run resumes


def get_world_size() -> int:
    """The number of ranks that torchrun started. A config is loaded before they connect."""
    return int(os.environ.get("WORLD_SIZE", 1))


@dataclass(slots=True)
class ModelConfig(ConfigSection):
    """The `model` section: the architecture and its initialization."""

    name = "model"

    arch: Literal["modern", "classic", "roberta", "xlm-roberta", "camembert", "distilbert"] = config_field(
        "modern",
        "`modern`: pre-norm, RoPE, GeGLU, no biases. `classic`: the original BERT. The others are variants of it.",
    )
    n_layers: int = config_field(12, "Number of encoder layers.", at_least=1, at_most=1024)
    d_model: int = config_field(768, "Hidden size.", at_least=1, at_most=MAX_HIDDEN_SIZE)
    n_heads: int = config_field(12, "Number of attention heads; must divide `d_model`.", at_least=1)
    ffn_hidden_size: int | None = config_field(
        None,
        "Feed-forward hidden size; for `modern`, of each half of the GLU. Null: 4 × `d_model` for `classic`, and 8/3 × "
        "`d_model`, rounded up to a multiple of 64, for `modern`.",
        at_least=1,
        at_most=4 * MAX_HIDDEN_SIZE,
    )
    local_window: int | None = config_field(
        None, "Window size of local layers (`modern`): 128 spans 64 tokens each way. Null: all are global.", at_least=2
    )
    layer_pattern: str = config_field(
        "GLL", "With `local_window`, the cycle of global (G) and local (L) layers. transformers 4 needs one G, then Ls."
    )
    rope_theta: float = config_field(10_000.0, "RoPE base of global layers (`modern`).", above=1)
    local_rope_theta: float = config_field(10_000.0, "RoPE base of local layers (`modern`).", above=1)
    dropout: float = config_field(
        0.0, "Dropout probability of embeddings, residual branches and (`classic`) attention.", at_least=0, below=1
    )
    init_from: str | None = config_field(
        None,
        "Initial run, model directory or Hub name. Sets the tokenizer, the architecture and the recipe's defaults.",
    )
    init_std: float = config_field(0.02, "Standard deviation of the initial weights.", above=0)

    def with_architecture_of(self, other: "ModelConfig", keep_given: bool = False) -> Self:
        """A copy with the architecture of existing weights, and its own `dropout` and `init_from`."""
        names = frozenset(field.name for field in fields(ModelConfig))
        own_names = {"dropout", "init_from", *(self.given_keys if keep_given else ())}
        section = replace(self, **{name: getattr(other, name) for name in names - own_names})
        section.given_keys = names
        return section

    def to_dict(self) -> dict[str, Any]:
        """With `init_from`, it omits the keys that the weights will set."""
        values = ConfigSection.to_dict(self)
        kept_names = {"dropout", "init_from", *self.given_keys} if self.init_from else values
        return {name: value for name, value in values.items() if name in kept_names}

    def validate(self) -> None:
        has_shape = not self.init_from  # otherwise the weights have yet to set it
        if has_shape and self.d_model % self.n_heads:
            raise UserError(f"model.d_model ({self.d_model}) must be a multiple of model.n_heads ({self.n_heads})")
        if has_shape and self.arch == "modern" and self.d_model // self.n_heads % 2:
            raise UserError(f"RoPE needs an even model.d_model / model.n_heads, not {self.d_model // self.n_heads}")
        self.layer_pattern = self.layer_pattern.upper()
        if set(self.layer_pattern) - {"G", "L"}:
            raise UserError(f"model.layer_pattern must contain only G and L, not {self.layer_pattern!r}")


@dataclass(slots=True)
class DatasetConfig(ConfigSection):
    """One dataset of `data.mix`."""

    name = "data.mix.NAME"

    train_path: list[str] = config_field([], "Training shards, as for `data.train_path`.")
    val_path: list[str] = config_field([], "Validation shards. Empty: the training directory's own, if any.")
    test_path: list[str] = config_field([], "Test shards. Empty: the training directory's own, if any.")
    weight: float = config_field(1.0, "Mixture weight: the relative fraction of sequences.", above=0)

    def validate(self) -> None:
        if not self.train_path:
            raise UserError(f"{self.name}.train_path is missing")


@dataclass(slots=True)
class DataConfig(ConfigSection):
    """The `data` section: the corpus, its preprocessing and the tokenizer."""

    name = "data"

    sources: list[str] = mutable_field(
        [], "Text to tokenize and cache: files, directories, globs, `hf:NAME[:CONFIG[:SPLIT]]` or `builtin:docstrings`."
    )
    documents: Literal["line", "paragraph", "file"] | None = config_field(
        None, "Document unit of plain text. Null: `file` for source code, `paragraph` if hard-wrapped, else `line`."
    )
    text_column: str = config_field("text", "The field of a record that contains its text.")
    vocab_size: int = config_field(32_768, "Vocabulary size of a new tokenizer.", at_least=16, at_most=1 << 20)
    tokenizer_type: Literal["bpe", "wordpiece"] | None = config_field(
        None, "The tokenizer to train: `bpe` (byte-level, lossless) or `wordpiece`. Null: `bpe`."
    )
    cased: bool | None = config_field(
        None, "Whether the tokenizer keeps case. Null: `bpe` does, `wordpiece` does not, and a given one keeps its own."
    )
    deduplicate: bool = config_field(False, "Drop documents that are exact duplicates of earlier ones.")
    split: list[float] | None = config_field(
        None, "Ratio of train, val and test documents. Null: 949, 50, 1, with more val in a small corpus.", at_least=0
    )
    train_path: str | list[str] | None = mutable_field(
        None, "Tokenized shards: a prepared directory, or files, directories and globs."
    )
    val_path: str | list[str] | None = mutable_field(None, "Validation shards. Null: the training directory's, if any.")
    test_path: str | list[str] | None = mutable_field(
        None, "Test shards, evaluated at the end. Null: the training directory's, if any."
    )
    mix: dict[str, DatasetConfig] = mutable_field(
        {}, "Several datasets by name, each with `train_path`, `weight` and optionally `val_path` and `test_path`."
    )
    tokenizer: str | None = mutable_field(
        None, "A `tokenizer.json`, `vocab.txt`, directory or Hub name. Null: train on `sources`, or the shards' own."
    )
    max_unknown_fraction: float = mutable_field(
        0.1, "Maximum fraction of unknown tokens in data.", at_least=0, at_most=1
    )

    def with_defaults_from(self, stored: Self) -> Self:
        """A copy with the stored value of each null key, so that a changed default never changes stored data."""
        names = [name for name in ("documents", "tokenizer_type", "split") if getattr(self, name) is None]
        return replace(self, **{name: getattr(stored, name) for name in names})

    def validate(self) -> None:
        if sum(map(bool, [self.sources, self.train_path, self.mix])) > 1:
            raise UserError("set only one of data.sources (text), data.train_path (shards) and data.mix")
        if self.mix and (self.val_path or self.test_path):
            raise UserError("with data.mix, each dataset has its own val_path and test_path; unset those of `data`")
        if self.split is not None and (len(self.split) != 3 or not sum(self.split)):
            raise UserError(f"data.split must be three weights (train, val, test), not all zero; got {self.split}")


@dataclass(slots=True)
class TrainConfig(ConfigSection):
    """The `train` section: budget, batch size, optimizer, learning rate schedule, masking and data loading."""

    name = "train"

    seq_len: int = config_field(128, "Sequence length in tokens.", at_least=3, at_most=MAX_SEQ_LEN)
    frame_rows: bool = config_field(True, "Replace each sequence's first and last token by `[CLS]` and `[SEP]`.")
    epochs: int | None = config_field(1, "Budget in epochs. Null: as many as the other budgets allow.", at_least=1)
    max_train_seqs: int | None = config_field(None, "Use each dataset's first N sequences. Null or 0: all.", at_least=0)
    max_steps: int | None = config_field(None, "Budget in optimizer steps. The smallest budget applies.", at_least=1)
    max_tokens: int | None = config_field(None, "Budget in tokens. The smallest budget applies.", at_least=1)
    max_minutes: float | None = config_field(None, "Budget in wall-clock time, from process start to exit.", above=0)
    early_stop_patience: int | None = config_field(
        None, "Stop after this many validations without improvement, and export the best model.", at_least=1
    )

    micro_batch_size: int = config_field(
        0,
        "Global micro-batch and initial batch size. Null: from `per_device_batch_size`, or 32.",
        allow_auto=True,
        at_least=0,
        at_most=MAX_BATCH,
    )
    per_device_batch_size: int | None = config_field(
        None, "Micro-batch size per rank. Sets `micro_batch_size` at the first start.", at_least=1, at_most=MAX_BATCH
    )
    max_batch_size: int = config_field(
        512,
        "Final batch size in sequences; a multiple of `micro_batch_size`.",
        allow_auto=True,
        at_least=1,
        at_most=MAX_BATCH,
    )
    anneal_batch_size: bool = config_field(True, "Warm up the batch size. False: every step uses `max_batch_size`.")
    batch_size_anneal_frac: float = config_field(0.8, "Budget fraction of batch-size warmup.", at_least=0, at_most=1)
    batch_size_anneal_shape: Literal["linear", "geometric", "adaptive"] = config_field(
        "linear", "The batch size grows linearly in steps, geometrically in tokens, or with the gradient noise scale."
    )
    batch_schedule: list[list[float]] = config_field(
        [], "Points `[budget fraction, batch size]`, linearly interpolated. If set, replaces the warmup."
    )

    head_start: bool = config_field(False, "Initialize a new model from token co-occurrence in the training data.")
    optimizer: Literal["Adam", "AdamW", "Muon"] = config_field(
        "AdamW", "`Adam` adds weight decay to the gradient. `Muon` trains the linear layers, and AdamW the rest."
    )
    muon_lr_scale: float = config_field(2.0, "Muon's learning rate, as a multiple of AdamW's.", above=0)
    muon_momentum: float = config_field(0.95, "Muon's Nesterov momentum.", at_least=0, below=1)
    muon_weight_decay: float | None = config_field(None, "Muon's weight decay. Null: `weight_decay`.", at_least=0)
    muon_normalize_rows: bool = config_field(False, "Scale each row of Muon's update by its running RMS (NorMuon).")
    fused: bool | None = config_field(None, "Use torch's fused optimizer. Null: yes, unless `eight_bit`.")
    eight_bit: bool = config_field(False, "Use 8-bit optimizer state (bitsandbytes), except for the embeddings.")
    b1: float = config_field(0.9, "Adam's beta1.", at_least=0, below=1)
    b2: float = config_field(0.98, "Adam's beta2.", at_least=0, below=1)
    b2_half_life_tokens: int | None = config_field(
        None, "Replaces `b2` at each step by the value that has this half-life in tokens. Null: `b2`.", at_least=1
    )
    eps: float = config_field(1e-8, "Adam's epsilon.", above=0)
    weight_decay: float = config_field(0.01, "Applied to matrices and embeddings, not norms or biases.", at_least=0)
    max_grad_norm: float | None = config_field(1.0, "Clip the gradient to this norm. Null or 0: never.", at_least=0)

    max_lr: float = config_field(1e-3, "Peak learning rate.", allow_auto=True, above=0)
    lr_batch_exponent: float = config_field(
        0.0, "Multiply the learning rate by (batch size / `micro_batch_size`) to this power.", at_least=0, at_most=1
    )
    pct_start: float = config_field(0.1, "Fraction of micro-batches in learning rate warmup.", at_least=0, at_most=1)
    pct_hold: float = config_field(0.0, "Fraction at `max_lr`, between warmup and decay.", at_least=0, at_most=1)
    start_div_factor: float = config_field(25.0, "The initial learning rate is `max_lr` divided by this.", above=0)
    end_div_factor: float = config_field(1e4, "The final learning rate is the initial one divided by this.", above=0)
    anneal_strategy: Literal["cosine", "linear", "constant"] = config_field(
        "linear", "Shape of the learning rate warmup and decay. `constant` warms up linearly, then stays at `max_lr`."
    )
    total_microbatches: int | None = mutable_field(
        None, "Scheduler length, for a custom training loop. The trainer derives it from the budget.", at_least=1
    )

    mask_prob: float = config_field(
        0.15, "Mask probability of non-special tokens. Validation uses 0.15.", above=0, at_most=1
    )
    final_mask_prob: float | None = config_field(
        None, "The mask probability moves linearly from `mask_prob` to this. Null: constant.", above=0, at_most=1
    )
    masking: Literal["token", "word", "span"] = config_field("token", "Masking unit. Validation always uses `token`.")
    mean_span_words: float = config_field(3.0, "Mean of the geometric span length distribution, in words.", at_least=1)
    negatives: int | None = config_field(
        None, "Sampled softmax: the minimum number of negatives in each forward pass. Null: full softmax.", at_least=1
    )
    document_attention: bool = config_field(False, "Mask attention between the documents packed in a sequence.")
    quantization: Literal["int8", "int4"] | None = config_field(
        None, "Quantization-aware training (torchao): fake-quantize weights to this type, and activations to int8."
    )
    quantization_frac: float = config_field(
        1.0, "The final fraction of the budget that trains with `quantization`.", above=0, at_most=1
    )
    in_memory: bool = mutable_field(False, "Load the shards into memory at startup. The sequences do not change.")
    train_workers: int = mutable_field(0, "DataLoader workers. 0: load in the main process.", at_least=0, at_most=256)
    seed: int = config_field(0, "Seed of the initial weights, the sequence order, the masks and dropout.", at_least=0)

    def validate(self) -> None:
        if not self.micro_batch_size and (self.per_device_batch_size or "micro_batch_size" not in self.auto_keys):
            self.micro_batch_size = self.per_device_batch_size * get_world_size() if self.per_device_batch_size else 32
        if self.batch_schedule:
            self._check_batch_schedule()
        # With per_device_batch_size, resuming may still replace micro_batch_size by its stored value.
        is_final = not (self.per_device_batch_size or self.auto_keys & {"micro_batch_size", "max_batch_size"})
        if is_final and self.max_batch_size % self.micro_batch_size:
            raise UserError(
                f"train.max_batch_size ({self.max_batch_size}) must be a multiple of "
                f"train.micro_batch_size ({self.micro_batch_size})"
            )
        if self.fused and self.eight_bit:
            raise UserError("train.fused and train.eight_bit cannot both be true: there is no fused 8-bit optimizer")
        if self.pct_hold and self.pct_start + self.pct_hold > 1:
            raise UserError(f"train.pct_start ({self.pct_start}) and train.pct_hold ({self.pct_hold}) add up to over 1")
        if not (self.epochs or self.max_steps or self.max_tokens or self.max_minutes):
            raise UserError("the run has no budget: set train.epochs, max_steps, max_tokens or max_minutes")

    def get_sequence_budget(self, dataset_size: int) -> int:
        """The largest sequence count within every budget, with `dataset_size` sequences per epoch."""
        limits = [
            self.epochs and self.epochs * dataset_size,
            self.max_tokens and self.max_tokens // self.seq_len,
            self.max_steps and (self.max_steps + 1) * self.max_batch_size,
            UNBOUNDED_SEQUENCE_COUNT,
        ]
        return min(limit for limit in limits if limit is not None) if dataset_size else 0

    def _check_batch_schedule(self) -> None:
        previous_fraction = 0.0
        for point in self.batch_schedule:
            if len(point) != 2 or not (previous_fraction <= point[0] <= 1 and 1 <= point[1] <= MAX_BATCH):
                raise UserError(
                    "train.batch_schedule must be points such as [[0, 32], [0.8, 256]], with ascending budget "
                    f"fractions from 0 to 1, and batch sizes from 1 to {MAX_BATCH:,}; got {point}"
                )
            previous_fraction = point[0]
        largest_size = max(batch_size for _, batch_size in self.batch_schedule)
        unit = self.micro_batch_size or 1  # 0 until it is derived
        self.max_batch_size = max(1, round(largest_size / unit)) * unit


@dataclass(slots=True)
class RunConfig(ConfigSection):
    """The `run` section: output directory, hardware, logging, validation and checkpoints."""

    name = "run"

    dir: str | None = mutable_field(None, "Run directory; a rerun with it resumes. Null: a new one under `runs/`.")
    branch_from: str | None = mutable_field(
        None, "A checkpoint (or a run's latest) whose weights, optimizer state and data position start this run."
    )
    device: str = mutable_field("auto", "`cpu`, `cuda` or `cuda:N`. `auto`: a GPU if there is one.")
    precision: Literal["auto", "fp32", "bf16", "fp16", "fp8"] = config_field(
        "auto", "`auto`: bf16 if the hardware supports it; otherwise fp16 on a GPU, and fp32 on a CPU. Never `fp8`."
    )
    compile: bool | None = mutable_field(
        None,
        "Use `torch.compile`. Null: yes, unless `train.max_minutes` ≤ 3, or in a brief run with `model.init_from`.",
    )
    cuda_graph: bool = mutable_field(
        True, "On a GPU, replay forward and backward as a CUDA graph, unless the model's Python has side effects."
    )
    kernels: Literal["auto", "triton", "torch"] = mutable_field(
        "auto", "`auto`: on CUDA, check and time both backends, and use the fastest correct one; elsewhere `torch`."
    )
    parallel: Literal["ddp", "fsdp"] = mutable_field(
        "ddp", "Replicate or shard the model over the ranks that tensor and pipeline parallelism leave."
    )
    tensor_parallel_size: int = mutable_field(
        1, "Ranks that divide each layer's heads and channels, and the vocabulary.", at_least=1
    )
    sequence_parallel: bool = mutable_field(False, "The tensor-parallel ranks also divide the residual stream.")
    pipeline_parallel_size: int = mutable_field(1, "Ranks that divide the layers, as pipeline stages.", at_least=1)
    max_rows_per_pass: int | None = mutable_field(
        None, "Cap on the sequences in a forward pass. Changes memory use and speed, not the result.", at_least=1
    )
    recompute: bool = mutable_field(False, "Activation checkpointing: recompute each layer in the backward pass.")
    deterministic: bool = mutable_field(False, "Use only deterministic algorithms. CPU runs are reproducible anyway.")
    log_interval: int = mutable_field(10, "Steps between `metrics.jsonl` records, besides first and last.", at_least=1)
    val_interval: int | None = mutable_field(500, "Steps between validations. Null or 0: only at the end.", at_least=0)
    val_interval_tokens: int | None = mutable_field(
        None, "Tokens between validations. If set, replaces `val_interval`.", at_least=1
    )
    max_val_seqs: int = config_field(1024, "Size of the fixed sample of validation sequences. 0: all.", at_least=0)
    save_interval: int | None = mutable_field(5000, "Steps between checkpoints. Null or 0: not by steps.", at_least=0)
    save_minutes: float | None = mutable_field(10.0, "Minutes between checkpoints. Null or 0: not by time.", at_least=0)
    keep_checkpoints: int = mutable_field(3, "Latest checkpoints kept, besides the best and last stable.", at_least=1)
    divergence_patience: int | None = mutable_field(
        25, "Stop after this many consecutive divergent steps, or 1/4 of a short run. Null or 0: never.", at_least=0
    )
    divergence_margin: float = mutable_field(
        1.0, "A step is divergent if its loss exceeds the best running mean by this, plus sampling noise.", above=0
    )
    profile_steps: list[int] = mutable_field([], "Steps to trace into `profile/`, printing the top ops.", at_least=1)
    use_wandb: bool = mutable_field(False, "Log to Weights & Biases.")
    wandb_project: str = mutable_field("rampbert", "The W&B project.")

    @property
    def model_parallel_size(self) -> int:
        """The number of ranks that work on one batch."""
        return self.tensor_parallel_size * self.pipeline_parallel_size

    @property
    def data_parallel_size(self) -> int:
        return max(1, get_world_size() // self.model_parallel_size)

    def validate(self) -> None:
        self.device = self.device.lower()


@dataclass(slots=True)
class Config:
    """The complete config of a run. Create one with `load_config`."""

    model: ModelConfig = field(default_factory=ModelConfig)
    data: DataConfig = field(default_factory=DataConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    run: RunConfig = field(default_factory=RunConfig)

    def to_dict(self) -> dict[str, dict[str, Any]]:
        return {name: getattr(self, name).to_dict() for name in SECTIONS}

    def __str__(self) -> str:
        """YAML that `load_config` parses to an equal config."""
        return yaml.safe_dump(self.to_dict(), sort_keys=False, allow_unicode=True)

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(str(self))}</pre>"


SECTIONS = {section.name: section for section in (ModelConfig, DataConfig, TrainConfig, RunConfig)}
# The keys of `model` that may change for existing weights, to extend their context.
CONTEXT_KEYS = ("rope_theta", "local_rope_theta", "local_window")
# The keys of `data` that determine the content of a prepared directory, besides its sources and a given tokenizer.
PREPROCESSING_KEYS = ("documents", "text_column", "split", "deduplicate", "vocab_size", "tokenizer_type", "cased")
