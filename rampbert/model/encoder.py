"""The encoder: embeddings, a stack of blocks, and the masked-language-model head.

`config.spec`, from architectures.py, selects ModernBERT, the original BERT or a variant of it. In the shapes below, B
is the batch size, T the sequence length, D `d_model`, V the vocabulary size, and P the number of predicted positions.
"""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rampbert.config import ModelConfig
from rampbert.config.fields import config_field
from rampbert.kernels.attention import attention, compute_rope_table
from rampbert.kernels.dispatch import FusedModule
from rampbert.kernels.dropout import Dropout
from rampbert.kernels.geglu import geglu
from rampbert.kernels.gelu import gelu
from rampbert.kernels.mlm_loss import mlm_loss
from rampbert.model.architectures import ARCHITECTURES, ArchitectureSpec
from rampbert.model.sampled_softmax import sample_softmax_candidates


@dataclass(slots=True)
class BERTConfig(ModelConfig):
    """The config's `model` section, plus what a run takes from its tokenizer and its sequence length."""

    vocab_size: int = config_field(32_768, "Number of token embeddings.", at_least=1)
    max_positions: int = config_field(512, "The longest input of a model with learned positions.", at_least=1)
    pad_id: int = config_field(0, "The padding token.", at_least=0)
    norm_eps: float | None = config_field(None, "Null: the architecture's own.", above=0)
    type_vocab_size: int = config_field(2, "Number of token types, in an architecture that has them.", at_least=1)

    @property
    def spec(self) -> ArchitectureSpec:
        return ARCHITECTURES[self.arch]

    @property
    def ffn_size(self) -> int:
        """`ffn_hidden_size`, or its default. A gated layer has three matrices, so 8/3 × D matches 4 × D in size."""
        return self.ffn_hidden_size or (64 * math.ceil(self.d_model / 24) if self.spec.gated_ffn else 4 * self.d_model)

    @property
    def eps(self) -> float:
        return self.norm_eps or self.spec.norm_eps

    @property
    def max_input_length(self) -> float:
        return math.inf if self.spec.use_rope else self.max_positions

    @property
    def position_offset(self) -> int:
        """The row of the position embeddings that the first token uses."""
        return self.pad_id + 1 if self.spec.offset_positions else 0

    @property
    def takes_token_type_ids(self) -> bool:
        return self.spec.use_token_types and self.type_vocab_size > 1

    @property
    def attention_dropout(self) -> float:
        return self.dropout if self.spec.attention_dropout else 0.0

    def get_window_radius(self, layer: int) -> int | None:
        """How many tokens in each direction the layer attends to; None for a global layer."""
        is_local = self.spec.use_rope and self.layer_pattern[layer % len(self.layer_pattern)] == "L"
        return self.local_window // 2 if is_local and self.local_window else None

    def get_rope_theta(self, layer: int) -> float:
        return self.local_rope_theta if self.get_window_radius(layer) else self.rope_theta


@dataclass(frozen=True)
class ModelSource:
    """What an export keeps of the model directory that the weights came from. The defaults describe a new model."""

    hf_config: dict[str, Any] = field(default_factory=dict)
    extra_weights: dict[str, Tensor] = field(default_factory=dict)  # those that BERT lacks, by their hf names
    files: dict[str, bytes] = field(default_factory=dict, repr=False)  # of the tokenizer and of sentence-transformers
    has_mlm_head: bool = True
    trained_length: int | None = None  # the longest input that the positions were trained for; None: unknown


def create_norm(config: BERTConfig) -> nn.Module:
    """Every normalization layer of the model."""
    return nn.LayerNorm(config.d_model, eps=config.eps, bias=config.spec.use_bias)


def gather_positions(x: Tensor, positions: Tensor | None) -> Tensor:
    """Select `positions` [B, P] of `x` [B, T, D], giving [B, P, D]. None selects all."""
    return x if positions is None else x.gather(1, positions[..., None].expand(-1, -1, x.size(-1)))


def get_weight_decay_groups(module: nn.Module, weight_decay: float) -> list[dict[str, Any]]:
    """Optimizer parameter groups with weight decay on matrices, and none on norms and biases."""
    parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
    return [
        {"params": [parameter for parameter in parameters if parameter.ndim > 1], "weight_decay": weight_decay},
        {"params": [parameter for parameter in parameters if parameter.ndim <= 1], "weight_decay": 0.0},
    ]


class Embeddings(nn.Module):
    """Token ids [B, T] to hidden states [B, T, D]."""

    def __init__(self, config: BERTConfig) -> None:
        super().__init__()
        self.tokens = nn.Embedding(config.vocab_size, config.d_model, padding_idx=config.pad_id)
        position_count = config.position_offset + config.max_positions
        padding_position = config.pad_id if config.spec.offset_positions else None
        self.positions = (
            None if config.spec.use_rope else nn.Embedding(position_count, config.d_model, padding_idx=padding_position)
        )
        self.token_types = nn.Embedding(config.type_vocab_size, config.d_model) if config.spec.use_token_types else None
        self.norm = create_norm(config)
        self.drop = Dropout(config.dropout)

    def forward(self, input_ids: Tensor, token_type_ids: Tensor | None) -> Tensor:
        x = self.tokens(input_ids)
        if self.token_types is not None:
            x = x + (self.token_types.weight[0] if token_type_ids is None else self.token_types(token_type_ids))
        if self.positions is not None and (pad_id := self.positions.padding_idx) is not None:  # RoBERTa's numbering
            is_token = input_ids != pad_id
            x = x + self.positions(is_token.cumsum(1) * is_token + pad_id)
        elif self.positions is not None:
            x = x + self.positions.weight[: input_ids.size(1)]
        return self.drop(self.norm(x))


class Attention(FusedModule):
    """Multi-head self-attention. It takes the arguments of `Block.forward`, and returns the same shape."""

    operation = "attention"

    def __init__(self, config: BERTConfig, layer: int) -> None:
        super().__init__()
        self.n_heads = config.n_heads
        self.window_radius = config.get_window_radius(layer)
        self.dropout = config.attention_dropout
        self.qkv = nn.Linear(config.d_model, 3 * config.d_model, bias=config.spec.use_bias)
        self.out = nn.Linear(config.d_model, config.d_model, bias=config.spec.use_bias)

    def forward(
        self, x: Tensor, rope: Tensor | None, key_mask: Tensor | None, document_ids: Tensor | None, keep: Tensor | None
    ) -> Tensor:
        qkv = self.qkv(x).unflatten(-1, (3, self.n_heads, -1))
        dropout = self.dropout if self.training else 0.0
        output = attention(qkv, rope, key_mask, document_ids, self.window_radius, dropout, keep, self.backend)
        return self.out(output.flatten(2))


class FeedForward(FusedModule):
    """The position-wise MLP, from [..., D] to [..., D]."""

    operation = "geglu"

    def __init__(self, config: BERTConfig) -> None:
        super().__init__()
        self.gated = config.spec.gated_ffn
        self.up = nn.Linear(config.d_model, config.ffn_size * (2 if self.gated else 1), bias=config.spec.use_bias)
        self.out = nn.Linear(config.ffn_size, config.d_model, bias=config.spec.use_bias)

    def forward(self, x: Tensor) -> Tensor:
        x = self.up(x)
        return self.out(geglu(x, self.backend) if self.gated else gelu(x))


class Block(nn.Module):
    """One encoder layer: attention and an MLP, each with a residual connection."""

    def __init__(self, config: BERTConfig, layer: int) -> None:
        super().__init__()
        self.post_norm = config.spec.post_norm
        # The embeddings end in a norm, so the first pre-norm layer needs none.
        self.attention_norm = create_norm(config) if self.post_norm or layer > 0 else nn.Identity()
        self.attention = Attention(config, layer)
        self.ffn_norm = create_norm(config)
        self.ffn = FeedForward(config)
        self.drop = Dropout(config.dropout)

    def forward(
        self, x: Tensor, rope: Tensor | None, key_mask: Tensor | None, document_ids: Tensor | None, keep: Tensor | None
    ) -> Tensor:
        """Map `x` [B, T, D] to [B, T, D], or to [B, P, D] with `keep`.

        Args:
            rope: cosines and sines, [2, T, head_dim / 2]; None with learned positions.
            key_mask: [B, T], false at padding.
            document_ids: [B, T]; a token attends only to tokens with its own id.
            keep: [B, P], the positions to return. Only the last block gets it, and skips all others after attention.
        """
        attended = self.attention(x if self.post_norm else self.attention_norm(x), rope, key_mask, document_ids, keep)
        x = gather_positions(x, keep) + self.drop(attended)
        if self.post_norm:
            x = self.attention_norm(x)
            return self.ffn_norm(x + self.drop(self.ffn(x)))
        return x + self.drop(self.ffn(self.ffn_norm(x)))


class Head(FusedModule):
    """The masked-language-model head. Its output projection is the token embedding, which `forward` receives."""

    operation = "mlm_loss"
    loss_function = staticmethod(mlm_loss)  # fp8.py overrides it during a run

    def __init__(self, config: BERTConfig) -> None:
        super().__init__()
        self.dense = nn.Linear(config.d_model, config.d_model, bias=config.spec.use_bias)
        self.norm = create_norm(config)
        self.bias = nn.Parameter(torch.zeros(config.vocab_size))
        self.negatives: int | None = None  # `train.negatives`, while a run trains this model

    def transform(self, x: Tensor) -> Tensor:
        return self.norm(gelu(self.dense(x)).to(x.dtype))

    def forward(self, x: Tensor, embedding: Tensor, labels: Tensor | None) -> Tensor:
        """From `x` [B, P, D] and `embedding` [V, D], the logits [B, P, V]; or with `labels` [B, P], the summed loss."""
        x = self.transform(x)
        if labels is None:
            return F.linear(x, embedding, self.bias)
        bias: Tensor = self.bias
        labels = labels.flatten()
        if self.negatives and self.training:
            embedding, bias, labels = sample_softmax_candidates(embedding, bias, labels, self.negatives)
        return self.loss_function(x.flatten(0, 1), embedding, bias, labels, self.backend)


class BERT(nn.Module):
    """A masked language model. A subclass may set `block_class`, or override any method."""

    block_class = Block
    source = ModelSource()

    def __init__(self, config: BERTConfig) -> None:
        super().__init__()
        self.config = config
        self.embeddings = Embeddings(config)
        self.blocks = nn.ModuleList(self.block_class(config, layer) for layer in range(config.n_layers))
        self.final_norm = nn.Identity() if config.spec.post_norm else create_norm(config)
        self.head = Head(config)

        # In a pre-norm model the residual branches add up, so their output projections shrink with depth.
        depth_divisor = 1.0 if config.spec.post_norm else math.sqrt(2 * config.n_layers)
        for name, module in self.named_modules():
            if isinstance(module, nn.Linear | nn.Embedding):
                nn.init.normal_(module.weight, std=config.init_std / (depth_divisor if name.endswith(".out") else 1.0))
            if isinstance(module, nn.Linear) and module.bias is not None:
                nn.init.zeros_(module.bias)

    def encode(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        document_ids: Tensor | None = None,
        positions: Tensor | None = None,
    ) -> Tensor:
        """The hidden states [B, T, D] of inputs [B, T]; or [B, P, D], computed for `positions` [B, P] alone."""
        key_mask = None if attention_mask is None else attention_mask.bool()
        ropes = self.compute_rope_tables(input_ids)
        x = self.embeddings(input_ids, token_type_ids)
        x = x.bfloat16() if self.uses_bf16_residual(x.device) else x
        for layer, (block, rope) in enumerate(zip(self.blocks, ropes, strict=True), start=1):
            x = block(x, rope, key_mask, document_ids, positions if layer == len(self.blocks) else None)
        return self.final_norm(x)

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        document_ids: Tensor | None = None,
        positions: Tensor | None = None,
        labels: Tensor | None = None,
    ) -> Tensor:
        """The logits [B, T, V], or [B, P, V] with `positions`. With `labels` (-100 for none), the mean loss.

        With `labels`, a subclass may return a dict of scalars: a run minimizes "loss", and logs the others.
        """
        hidden_states = self.encode(input_ids, attention_mask, token_type_ids, document_ids, positions)
        output = self.head(hidden_states, self.embeddings.tokens.weight, labels)
        return output if labels is None else output / (labels >= 0).sum().clamp(min=1)

    def get_optim_groups(self, weight_decay: float) -> list[dict[str, Any]]:
        return get_weight_decay_groups(self, weight_decay)

    def uses_bf16_residual(self, device: torch.device) -> bool:
        """Under bf16 autocast on a GPU, a pre-norm model's residual stream is bf16, which halves its memory traffic."""
        is_autocast = device.type == "cuda" and torch.is_autocast_enabled("cuda")
        return is_autocast and torch.get_autocast_dtype("cuda") == torch.bfloat16 and not self.config.spec.post_norm

    def compute_rope_tables(self, input_ids: Tensor) -> list[Tensor | None]:
        """The `rope` argument of each block."""
        config = self.config
        if not config.spec.use_rope:
            return [None] * len(self.blocks)
        thetas = [config.get_rope_theta(layer) for layer in range(len(self.blocks))]
        head_dim = config.d_model // config.n_heads
        tables = {theta: compute_rope_table(input_ids.size(1), head_dim, theta, input_ids.device) for theta in thetas}
        return [tables[theta] for theta in thetas]
