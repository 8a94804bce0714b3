"""The options of `rampbert finetune`."""

from dataclasses import dataclass
from typing import Literal

from rampbert.config.fields import ConfigSection, config_field
from rampbert.utils.errors import UserError, require_package


@dataclass(slots=True)
class FinetuneConfig(ConfigSection):
    """Each field is a command-line flag, and a keyword argument of `rampbert.finetune`."""

    name = "finetune"

    seeds: int = config_field(3, "Number of seeds to train.", at_least=1)
    epochs: int = config_field(3, "Number of epochs.", at_least=1)
    batch_size: int = config_field(32, "Examples per step.", at_least=1)
    lr: float | None = config_field(None, "Peak learning rate. Null: 3e-5 × (768 / d_model)², at most 1e-3.", above=0)
    max_len: int = config_field(128, "Longer inputs are truncated to this many tokens.", at_least=8)
    dropout: float = config_field(0.1, "Dropout probability; replaces the model's own.", at_least=0, below=1)
    device: str = config_field("auto", "As `run.device`.")
    precision: Literal["auto", "fp32", "bf16", "fp16"] = config_field("auto", "As `run.precision`.")
    quantization: Literal["int8", "int4"] | None = config_field(
        None, "As `train.quantization`: int8 or int4. The score is that of the fake-quantized model."
    )
    quantization_frac: float = config_field(
        1.0, "The final fraction of the steps that trains with it. 0: quantize only to score.", at_least=0, at_most=1
    )
    out: str | None = config_field(None, "Save the first seed's model here, for transformers.")
    text_column: str = config_field("text", "Custom data: the column of the text.")
    pair_column: str | None = config_field(None, "Custom data: the column of a second text.")
    label_column: str = config_field("label", "Custom data: the column of the label.")
    val: str | None = config_field(None, "Custom data: a validation file. Null: 10% is held out.")
    regression: bool | None = config_field(None, "Custom data: labels are continuous. Null: if not all integers.")

    def validate(self) -> None:
        if self.quantization:
            require_package("torchao", "--quantization")
        elif self.quantization_frac < 1:
            raise UserError("--quantization-frac has no effect without --quantization")
