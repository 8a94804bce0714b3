"""An encoder with a task head, equivalent to the ForSequenceClassification class of its `transformers` model."""

from collections.abc import Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from tokenizers import Tokenizer
from torch import Tensor, nn

from rampbert.model.encoder import BERT
from rampbert.model.hf_conversion import convert_weights_to_hf, is_encoder_parameter
from rampbert.model.hf_export import Exporter, save_weights
from rampbert.model.loading import read_model_source
from rampbert.utils.filesystem import create_directory_atomically, write_json


class Classifier(nn.Module):
    """Maps inputs [B, T] to logits [B, output_count]. A pretrained pooler is loaded from `directory`, if it has one."""

    def __init__(self, encoder: BERT, output_count: int, directory: Path) -> None:
        super().__init__()
        config = encoder.config
        self.encoder, self.drop = encoder, nn.Dropout(config.dropout)
        self.classifier = _create_linear(config.d_model, output_count)
        source = read_model_source(directory, config)
        # ModernBERT's config selects its pooling, and `transformers` defaults to the first token.
        self.use_mean_pooling = not config.spec.hf_pooler and (
            not source.hf_config or source.hf_config.get("classifier_pooling") == "mean"
        )
        if config.spec.hf_pooler:
            self.pooler = _create_linear(config.d_model, config.d_model)
            state = self.pooler.state_dict()
            self.pooler.load_state_dict(
                {name: source.extra_weights.get(f"{config.spec.hf_pooler}.{name}", state[name]) for name in state}
            )

    def forward(self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor | None = None) -> Tensor:
        spec = self.encoder.config.spec
        inputs = input_ids, attention_mask, token_type_ids if self.encoder.config.takes_token_type_ids else None
        if self.use_mean_pooling:
            hidden = self.encoder.encode(*inputs)
            pooled = (hidden * attention_mask[..., None]).sum(1) / attention_mask.sum(1, keepdim=True)
        else:  # only [CLS] is pooled, so the last layer skips all other positions
            pooled = self.encoder.encode(*inputs, positions=input_ids[:, :1] * 0)[:, 0]
        if spec.hf_pooler:
            pooled = getattr(torch, spec.pooler_activation)(self.pooler(pooled))
        else:
            pooled = self.encoder.head.transform(pooled)
        with torch.autocast(pooled.device.type, enabled=False):  # bf16 rounding would create ties in a regression
            return self.classifier(self.drop(pooled.float()))

    def compute_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Mean squared error for floating-point `labels` [B], and cross-entropy for class indices."""
        return F.mse_loss(logits[:, 0], labels) if labels.is_floating_point() else F.cross_entropy(logits, labels)

    def export(self, tokenizer: Tokenizer, classes: Sequence[str], out: Path) -> None:
        """Write a model directory that `transformers` loads. `classes` is empty for a regression."""
        exporter, config = Exporter(self.encoder, tokenizer), self.encoder.config
        weights = convert_weights_to_hf(self.encoder.state_dict(), config.arch)
        weights = {name: tensor for name, tensor in weights.items() if is_encoder_parameter(name, config.arch)}
        weights |= self.classifier.state_dict(prefix=f"{config.spec.hf_classifier}.")
        if config.spec.hf_pooler:
            weights |= self.pooler.state_dict(prefix=f"{config.spec.hf_pooler}.")
        else:
            head_state = self.encoder.head.state_dict(prefix="head.")
            weights |= convert_weights_to_hf({k: v for k, v in head_state.items() if k != "head.bias"}, config.arch)
        exporter.config.pop("num_labels", None)  # the source's would override id2label
        label_names = list(classes) or ["score"]
        head_config = {
            "architectures": [config.spec.hf_class.replace("MaskedLM", "SequenceClassification")],
            "id2label": dict(enumerate(label_names)),
            "label2id": {name: index for index, name in enumerate(label_names)},
            "problem_type": "single_label_classification" if classes else "regression",
        }
        with create_directory_atomically(out) as temporary_directory:
            save_weights({name: tensor.cpu() for name, tensor in weights.items()}, temporary_directory)
            write_json(temporary_directory / "config.json", exporter.config | head_config)
            exporter.write_tokenizer(temporary_directory)


def _create_linear(in_features: int, out_features: int) -> nn.Linear:
    layer = nn.Linear(in_features, out_features)
    nn.init.normal_(layer.weight, std=0.02)
    nn.init.zeros_(layer.bias)
    return layer
