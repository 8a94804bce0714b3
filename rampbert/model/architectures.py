"""What distinguishes each architecture of the one encoder, and what `transformers` calls its parts."""

from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True)
class ArchitectureSpec:
    """One `model_type` of `transformers`."""

    post_norm: bool  # normalize after each residual sum; otherwise before each branch, and once more at the end
    use_rope: bool  # rotary positions, with optional local windows; otherwise learned position embeddings
    use_token_types: bool
    use_bias: bool  # in linear layers and norms
    gated_ffn: bool  # GeGLU; otherwise GELU
    attention_dropout: bool  # whether `model.dropout` also applies to the attention probabilities
    norm_eps: float  # the default of `transformers`
    hf_class: str
    hf_prefix: str  # of the encoder's weights; a checkpoint of the base model class omits it
    hf_modules: dict[str, list[str]]  # our module to its modules, which ours concatenates; {} is the layer index
    hf_decoder: str  # the output projection, whose tied parameters a checkpoint may store under this name
    hf_config_keys: dict[str, str]  # our config key to its key
    hf_dropout_keys: list[str]  # all receive `model.dropout`, which is read from the first
    hf_fixed_config: dict[str, Any]  # settings with one supported value, which is also their default
    offset_positions: bool = False  # position ids skip padding tokens, and start at `pad_id` + 1
    hf_pooler: str | None = None  # a classifier's dense layer on the first token; None: it reuses the MLM head's
    pooler_activation: str = "tanh"
    hf_classifier: str = "classifier"


_SHARED_CONFIG_KEYS = {
    "vocab_size": "vocab_size",
    "n_layers": "num_hidden_layers",
    "d_model": "hidden_size",
    "n_heads": "num_attention_heads",
    "ffn_hidden_size": "intermediate_size",
    "max_positions": "max_position_embeddings",
    "pad_id": "pad_token_id",
    "init_std": "initializer_range",
}

MODERNBERT = ArchitectureSpec(
    post_norm=False,
    use_rope=True,
    use_token_types=False,
    use_bias=False,
    gated_ffn=True,
    attention_dropout=False,
    norm_eps=1e-5,
    hf_class="ModernBertForMaskedLM",
    hf_prefix="model.",
    hf_modules={
        "embeddings.tokens": ["model.embeddings.tok_embeddings"],
        "embeddings.norm": ["model.embeddings.norm"],
        "blocks.{}.attention_norm": ["model.layers.{}.attn_norm"],
        "blocks.{}.attention.qkv": ["model.layers.{}.attn.Wqkv"],
        "blocks.{}.attention.out": ["model.layers.{}.attn.Wo"],
        "blocks.{}.ffn_norm": ["model.layers.{}.mlp_norm"],
        "blocks.{}.ffn.up": ["model.layers.{}.mlp.Wi"],
        "blocks.{}.ffn.out": ["model.layers.{}.mlp.Wo"],
        "final_norm": ["model.final_norm"],
        "head.dense": ["head.dense"],
        "head.norm": ["head.norm"],
        "head": ["decoder"],
    },
    hf_decoder="decoder",
    hf_config_keys=_SHARED_CONFIG_KEYS | {"norm_eps": "norm_eps"},
    hf_dropout_keys=["embedding_dropout", "mlp_dropout"],
    hf_fixed_config={
        "model_type": "modernbert",
        "hidden_activation": "gelu",
        "classifier_activation": "gelu",
        "decoder_bias": True,
        "tie_word_embeddings": True,
        **dict.fromkeys(["norm_bias", "attention_bias", "mlp_bias", "classifier_bias"], False),
    },
)


def _map_bert_encoder(prefix: str) -> dict[str, list[str]]:
    """The `hf_modules` that BERT and RoBERTa share: all but the head."""
    layer = prefix + "encoder.layer.{}."
    return {
        "embeddings.tokens": [prefix + "embeddings.word_embeddings"],
        "embeddings.positions": [prefix + "embeddings.position_embeddings"],
        "embeddings.token_types": [prefix + "embeddings.token_type_embeddings"],
        "embeddings.norm": [prefix + "embeddings.LayerNorm"],
        "blocks.{}.attention.qkv": [layer + "attention.self." + name for name in ("query", "key", "value")],
        "blocks.{}.attention.out": [layer + "attention.output.dense"],
        "blocks.{}.attention_norm": [layer + "attention.output.LayerNorm"],
        "blocks.{}.ffn.up": [layer + "intermediate.dense"],
        "blocks.{}.ffn.out": [layer + "output.dense"],
        "blocks.{}.ffn_norm": [layer + "output.LayerNorm"],
    }


ORIGINAL_BERT = ArchitectureSpec(
    post_norm=True,
    use_rope=False,
    use_token_types=True,
    use_bias=True,
    gated_ffn=False,
    attention_dropout=True,
    norm_eps=1e-12,
    hf_class="BertForMaskedLM",
    hf_prefix="bert.",
    hf_modules={
        **_map_bert_encoder("bert."),
        "head.dense": ["cls.predictions.transform.dense"],
        "head.norm": ["cls.predictions.transform.LayerNorm"],
        "head": ["cls.predictions"],
    },
    hf_decoder="cls.predictions.decoder",
    hf_config_keys=_SHARED_CONFIG_KEYS | {"norm_eps": "layer_norm_eps", "type_vocab_size": "type_vocab_size"},
    hf_dropout_keys=["hidden_dropout_prob", "attention_probs_dropout_prob"],
    hf_fixed_config={"model_type": "bert", "hidden_act": "gelu", "tie_word_embeddings": True},
    hf_pooler="bert.pooler.dense",
)


def _create_roberta_spec(model_type: str, hf_class: str) -> ArchitectureSpec:
    return replace(
        ORIGINAL_BERT,
        offset_positions=True,
        hf_class=hf_class,
        hf_prefix="roberta.",
        hf_modules={
            **_map_bert_encoder("roberta."),
            "head.dense": ["lm_head.dense"],
            "head.norm": ["lm_head.layer_norm"],
            "head": ["lm_head"],
        },
        hf_decoder="lm_head.decoder",
        hf_fixed_config=ORIGINAL_BERT.hf_fixed_config | {"model_type": model_type},
        hf_pooler="classifier.dense",
        hf_classifier="classifier.out_proj",
    )


DISTILBERT = replace(
    ORIGINAL_BERT,
    use_token_types=False,
    hf_class="DistilBertForMaskedLM",
    hf_prefix="distilbert.",
    hf_modules={
        "embeddings.tokens": ["distilbert.embeddings.word_embeddings"],
        "embeddings.positions": ["distilbert.embeddings.position_embeddings"],
        "embeddings.norm": ["distilbert.embeddings.LayerNorm"],
        "blocks.{}.attention.qkv": ["distilbert.transformer.layer.{}.attention." + name + "_lin" for name in "qkv"],
        "blocks.{}.attention.out": ["distilbert.transformer.layer.{}.attention.out_lin"],
        "blocks.{}.attention_norm": ["distilbert.transformer.layer.{}.sa_layer_norm"],
        "blocks.{}.ffn.up": ["distilbert.transformer.layer.{}.ffn.lin1"],
        "blocks.{}.ffn.out": ["distilbert.transformer.layer.{}.ffn.lin2"],
        "blocks.{}.ffn_norm": ["distilbert.transformer.layer.{}.output_layer_norm"],
        "head.dense": ["vocab_transform"],
        "head.norm": ["vocab_layer_norm"],
        "head": ["vocab_projector"],
    },
    hf_decoder="vocab_projector",
    hf_config_keys=_SHARED_CONFIG_KEYS
    | {"n_layers": "n_layers", "d_model": "dim", "n_heads": "n_heads", "ffn_hidden_size": "hidden_dim"},
    hf_dropout_keys=["dropout", "attention_dropout"],
    hf_fixed_config={
        "model_type": "distilbert",
        "activation": "gelu",
        "sinusoidal_pos_embds": False,
        "tie_word_embeddings": True,
    },
    hf_pooler="pre_classifier",
    pooler_activation="relu",
)

ARCHITECTURES = {  # by `model.arch`
    "modern": MODERNBERT,
    "classic": ORIGINAL_BERT,
    "roberta": _create_roberta_spec("roberta", "RobertaForMaskedLM"),
    "xlm-roberta": _create_roberta_spec("xlm-roberta", "XLMRobertaForMaskedLM"),
    "camembert": _create_roberta_spec("camembert", "CamembertForMaskedLM"),
    "distilbert": DISTILBERT,
}
