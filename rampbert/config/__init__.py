"""The typed config: schema.py declares keys, fields.py validates values, and loading.py reads files and overrides."""

from rampbert.config.loading import load_config, parse_overrides
from rampbert.config.schema import Config, DataConfig, DatasetConfig, ModelConfig, RunConfig, TrainConfig

__all__ = [
    "Config",
    "DataConfig",
    "DatasetConfig",
    "ModelConfig",
    "RunConfig",
    "TrainConfig",
    "load_config",
    "parse_overrides",
]
