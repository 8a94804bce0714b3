"""Read a study file into one validated config per variant, and the learning rate multipliers and seeds to run."""

import reprlib
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rampbert.config import Config, load_config
from rampbert.config.fields import ConfigSection, config_field, is_null
from rampbert.config.loading import (
    DATA_PATH_KEYS,
    MAX_FILE_BYTES,
    Layer,
    flatten,
    parse_yaml,
    resolve_config_path,
    sets_train_data,
)
from rampbert.utils.errors import UserError, escape_control_characters

STUDY_KEYS = ("config", "common", "rates", "seeds", "variants")
MAX_RUNS = 10_000


@dataclass(slots=True)
class Grid(ConfigSection):
    """The values that every variant runs with. A config section, so that its numbers parse as a config's do."""

    name = "study"

    rates: list[float] = config_field([1], "Multipliers of each variant's `train.max_lr`.", above=0)
    seeds: list[int] = config_field([], "Values of `train.seed`. Empty: each variant's own.", at_least=0)

    def validate(self) -> None:
        self.rates = sorted(self.rates) or [1.0]
        for key, values in (("rates", self.rates), ("seeds", self.seeds)):
            if duplicates := [value for value, count in Counter(values).items() if count > 1]:
                raise UserError(f"{self.name}.{key} lists {duplicates[0]} twice")


@dataclass
class Study:
    """The content of a study file."""

    variants: dict[str, Config]
    grid: Grid


def read_study(path: Path, overrides: Mapping[str, Any] | None = None) -> Study:
    """Later layers win: the base `config`, `common`, `overrides`, and a variant's own overrides."""
    tree = _read_tree(path)
    with prefix_errors(str(path)):
        if unknown_keys := [key for key in tree if key not in STUDY_KEYS]:
            raise UserError(f"unknown key {unknown_keys[0]}; a study has {', '.join(STUDY_KEYS)}")
        if not isinstance(base := tree.get("config"), str) or is_null(base):
            raise UserError("`config` must name one config file or a built-in config, such as base")
        if not isinstance(variants := tree.get("variants"), dict) or not variants:
            raise UserError("`variants` must map at least one name to its overrides, such as `baseline: {}`")
        grid = Grid(**{key: tree[key] for key in ("rates", "seeds") if key in tree})
        if (run_count := len(variants) * len(grid.rates) * max(1, len(grid.seeds))) > MAX_RUNS:
            raise UserError(f"variants × rates × seeds is {run_count:,} runs, and the limit is {MAX_RUNS:,}")

        shared_layers = [_parse_layer(tree.get("common"), "`common`"), flatten(overrides or {}, "the overrides")]
        base_path, configs = resolve_config_path(base, path.parent), {}
        for name, variant in variants.items():
            if not name.strip() or escape_control_characters(name) != name:
                raise UserError(f"the variant name {name!r} is empty or contains a control character")
            with prefix_errors(f"variant {name}"):
                layer = _merge_layers([*shared_layers, _parse_layer(variant, "its overrides")])
                if "run.dir" in layer:
                    raise UserError("run.dir cannot be overridden: each run has its own directory under --out")
                if "train.seed" in layer and grid.seeds:
                    raise UserError("train.seed is overridden, and `seeds` would replace it; remove one of them")
                configs[name] = load_config(base_path, layer | {"run.dir": None})
    return Study(configs, grid)


@contextmanager
def prefix_errors(prefix: str) -> Iterator[None]:
    """Add `prefix`, the file or variant that is invalid, to the message of a UserError."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{prefix}: {error}") from None


def _read_tree(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise UserError(f"cannot read the study {path}: {error.strerror}") from None
    if len(content) > MAX_FILE_BYTES:
        raise UserError(f"{path} is over {MAX_FILE_BYTES:,} bytes, too large for a study")
    if not isinstance(tree := parse_yaml(content, str(path)), dict):
        raise UserError(f"{path} must be a mapping with the keys {', '.join(STUDY_KEYS)}")
    return tree


def _parse_layer(tree: Any, origin: str) -> Layer:
    if not isinstance(tree, dict) and not is_null(tree):
        raise UserError(f"{origin} must be a mapping such as {{train.max_lr: 1e-3}}, not {reprlib.repr(tree)}")
    layer = flatten(tree, origin) if isinstance(tree, dict) else {}
    return {key: None if value == "" else value for key, value in layer.items()}  # in YAML, no value means null


def _merge_layers(layers: list[Layer]) -> Layer:
    """Merge before validating, because `common` may be valid only together with a variant."""
    merged: Layer = {}
    for layer in layers:
        replaced_keys = {*layer, *(DATA_PATH_KEYS if sets_train_data(layer) else ())}
        merged = {key: value for key, value in merged.items() if key not in replaced_keys} | layer
    return merged
