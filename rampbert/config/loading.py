"""Merge a YAML file, the files that it extends, and overrides into one Config."""

import difflib
import re
from collections.abc import Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import yaml

from rampbert.config.derived import derive_defaults
from rampbert.config.fields import AUTO, is_null
from rampbert.config.schema import SECTIONS, Config
from rampbert.utils.errors import UserError
from rampbert.utils.filesystem import PathLike
from rampbert.utils.run_layout import RunLayout

MAX_FILE_BYTES = 1 << 20
MAX_EXTENDS_DEPTH = 32
KEYS = [f"{name}.{field.name}" for name, section in SECTIONS.items() for field in fields(section)]
MIX_KEY_PATTERN = re.compile(r"data\.mix\.(.+)\.(\w+)")  # one key of one dataset, so that a sweep can vary it
TRAIN_DATA_KEYS = ("data.sources", "data.train_path", "data.mix")
DATA_PATH_KEYS = (*TRAIN_DATA_KEYS, "data.val_path", "data.test_path")

type Layer = dict[str, Any]  # "section.key" -> unparsed value; later layers override earlier ones


class BuiltInLayer(dict[str, Any]):
    """A layer from one of the package's own configs, whose keys do not count as set by the user."""


def load_config(base: PathLike | Config | None = None, overrides: Mapping[str, Any] | None = None) -> Config:
    """A new, validated Config from a file (or a Config, or the defaults) and {"section.key": value} overrides."""
    if isinstance(base, Config):
        layers = [flatten(base.to_dict(), "the config")]
        given_keys = {f"{name}.{key}" for name in SECTIONS for key in getattr(base, name).given_keys}
    else:
        layers = _read_config_file(resolve_config_path(base, Path())) if base is not None else []
        given_keys = {key for layer in layers if not isinstance(layer, BuiltInLayer) for key in layer}

    override_layer: Layer = {}
    for name, value in (overrides or {}).items():
        layer = flatten({name: value}, "the overrides")
        if empty_keys := [key for key, raw in layer.items() if isinstance(raw, str) and not raw.strip()]:
            raise UserError(f"{empty_keys[0]} is empty (an unset shell variable?); give it a value, or None")
        if sets_train_data(layer):
            override_layer = {key: raw for key, raw in override_layer.items() if key not in TRAIN_DATA_KEYS}
        override_layer |= layer

    merged: Layer = {}
    for layer in [*layers, override_layer]:
        empty_keys = [key for key in TRAIN_DATA_KEYS if layer.get(key) in ("", [])]
        if empty_keys and sets_train_data(merged) and not sets_train_data(layer):
            raise UserError(f"{empty_keys[0]} is empty, so the run would train on the data of the base config")
        if sets_train_data(layer):  # new data must never be validated against the old data's shards
            merged = {key: raw for key, raw in merged.items() if key not in DATA_PATH_KEYS}
        merged |= {key: raw for key, raw in layer.items() if key in KEYS}
        for match in filter(None, map(MIX_KEY_PATTERN.fullmatch, layer)):
            mix = merged.get("data.mix")
            if not isinstance(mix, dict) or not isinstance(mix.get(match[1]), dict):
                raise UserError(f"{match[0]}: data.mix has no dataset named {match[1]}")
            merged["data.mix"] = mix | {match[1]: mix[match[1]] | {match[2]: layer[match[0]]}}

    given_keys |= set(override_layer)
    is_resolved = not is_null(merged.get("train.total_microbatches"))  # a run's own config keeps every value
    if not is_null(merged.get("model.init_from")) and not is_resolved:
        merged = _apply_adaptation_defaults(merged, given_keys)

    sections: dict[str, Any] = {}
    for name, section in SECTIONS.items():
        sections[name] = section(**{k.partition(".")[2]: v for k, v in merged.items() if k.startswith(f"{name}.")})
    train, raw_size = sections["train"], merged.get("train.micro_batch_size")
    if train.per_device_batch_size and (is_null(raw_size) or str(raw_size).strip().lower() in (AUTO, "0")):
        train.micro_batch_size = train.per_device_batch_size * sections["run"].data_parallel_size
    config = derive_defaults(Config(**sections))
    for name in SECTIONS:
        getattr(config, name).given_keys = frozenset(
            k.partition(".")[2] for k in given_keys if k.startswith(f"{name}.")
        )
    return config


def _apply_adaptation_defaults(merged: Layer, given_keys: set[str]) -> Layer:
    """Replace the architecture and the recipe for a new model, wherever the user has not set them."""
    (defaults,) = _read_layers(resolve_config_path("adapt", Path(__file__).parent), 0)
    kept_keys = given_keys | {"model.init_from"}
    kept = {key: raw for key, raw in merged.items() if key in kept_keys or not key.startswith("model.")}
    return kept | {key: raw for key, raw in defaults.items() if key.startswith("train.") and key not in given_keys}


def parse_overrides(arguments: Sequence[str]) -> dict[str, Any]:
    """Parse `--section.key=value` and `--section.key value`. Lists and dicts are written as in YAML or Python."""
    overrides: dict[str, Any] = {}
    pending = list(arguments)
    while pending:
        argument = pending.pop(0)
        name, equals, text = argument.removeprefix("--").partition("=")
        if not equals:
            if not argument.startswith("--") or not pending or pending[0].startswith("--"):
                raise UserError(f"cannot read {argument!r}: an override looks like --section.key=value")
            text = pending.pop(0)
        value = parse_yaml(text, f"--{name}") if text.startswith(("[", "{")) else text
        for dotted_key, leaf in flatten({name: value}, "the overrides").items():
            overrides.pop(dotted_key, None)  # keep the order in which they last appeared
            overrides[dotted_key] = leaf
    return overrides


def resolve_config_path(name: PathLike, directory: Path) -> Path:
    """The file `name` in `directory`; or, for a name with no suffix, the built-in config."""
    path = directory / Path(name).expanduser()
    return path if path.is_file() else _find_built_in_config(str(name)) or path


def _find_built_in_config(name: str) -> Path | None:
    """The built-in configs are inside an installed package, and next to the package in a checkout."""
    package = Path(__file__).parent.parent
    return next(filter(Path.is_file, (root / "configs" / f"{name}.yaml" for root in (package, package.parent))), None)


def _read_config_file(path: Path) -> list[Layer]:
    """A run's own config.yaml also sets `run.dir`, so that it resumes the run even if the directory has moved."""
    layout = RunLayout(path.parent)
    is_run_config = path == layout.config_path and layout.holds_run()
    return [*_read_layers(path, 0), *[{"run.dir": str(path.parent)}] * is_run_config]


def sets_train_data(layer: Layer) -> bool:
    return any(not is_null(layer.get(name)) and layer[name] not in ([], {}) for name in TRAIN_DATA_KEYS)


def _read_layers(path: Path, depth: int) -> list[Layer]:
    if depth > MAX_EXTENDS_DEPTH:
        raise UserError(f"{path}: `extends` forms a cycle, or is more than {MAX_EXTENDS_DEPTH} files deep")
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        hint = f"; the built-in config is named {path.stem}, with no suffix" if _find_built_in_config(path.stem) else ""
        raise UserError(f"cannot read the config {path}: {error.strerror}{hint}") from None
    if len(content) > MAX_FILE_BYTES:
        raise UserError(f"{path} is over {MAX_FILE_BYTES:,} bytes, too large for a config")
    tree = parse_yaml(content, str(path)) or {}
    if not isinstance(tree, dict):
        raise UserError(f"{path} must be a mapping with the sections {', '.join(SECTIONS)}")
    parent = tree.pop("extends", None)
    built_in_path, layer = _find_built_in_config(path.stem), flatten(tree, str(path))
    layer = BuiltInLayer(layer) if built_in_path and path.samefile(built_in_path) else layer
    if is_null(parent):
        return [layer]
    if not isinstance(parent, str):
        raise UserError(f"{path}: `extends` must name one file")
    return [*_read_layers(resolve_config_path(parent, path.parent), depth + 1), layer]


def flatten(tree: Mapping[str, Any], origin: str) -> Layer:
    """Flatten sections to dotted keys, and reject unknown or duplicate ones. `origin` is for error messages."""
    layer: Layer = {}
    for name, value in tree.items():
        if name not in SECTIONS:
            entries = {name: value}
        elif isinstance(value, Mapping):
            entries = {f"{name}.{key}": leaf for key, leaf in value.items()}
        elif is_null(value):
            entries = {}
        else:
            raise UserError(f"{origin}: {name} must be a mapping of keys, such as {_suggest_key(name + '.')}")
        for dotted_key, leaf in entries.items():
            if dotted_key not in KEYS and not MIX_KEY_PATTERN.fullmatch(dotted_key):
                raise UserError(f"unknown key {dotted_key} in {origin}; did you mean {_suggest_key(dotted_key)}?")
            if dotted_key in layer:
                raise UserError(f"{dotted_key} is defined twice in {origin}")
            layer[dotted_key] = leaf
    return layer


def _suggest_key(name: str) -> str:
    same_name_keys = [key for key in KEYS if key.partition(".")[2] == name.rpartition(".")[2].lower()]
    candidates = KEYS if "." in name else [*KEYS, *SECTIONS, "extends"]
    return (same_name_keys or difflib.get_close_matches(name.lower(), candidates, n=1, cutoff=0))[0]


class _StringLoader(yaml.BaseLoader):
    """Keeps scalars as strings for each field to parse: YAML 1.1 would read 1e-4 as a string and `no` as false."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen_keys = set()
        for name, _ in node.value:
            if isinstance(name, yaml.ScalarNode) and name.value in seen_keys:
                raise yaml.MarkedYAMLError(problem=f"{name.value} is defined twice", problem_mark=name.start_mark)
            seen_keys.add(name.value if isinstance(name, yaml.ScalarNode) else None)
        return super().construct_mapping(node, deep)


def _measure_expanded_size(tree: Any, sizes: dict[int, int]) -> int:
    """Count the characters in `tree` with aliases expanded. `sizes` memoizes by object id, so the cost is linear."""
    if not isinstance(tree, list | dict):
        return 1 + len(tree or "")
    if id(tree) not in sizes:
        children = [*tree, *tree.values()] if isinstance(tree, dict) else tree
        sizes[id(tree)] = 1 + sum(_measure_expanded_size(child, sizes) for child in children)
    return sizes[id(tree)]


def parse_yaml(content: str | bytes, origin: str) -> Any:
    try:
        tree = yaml.load(content, _StringLoader)
        if _measure_expanded_size(tree, {}) > 2 * MAX_FILE_BYTES:
            raise UserError(f"{origin} expands to over {2 * MAX_FILE_BYTES:,} characters through its YAML aliases")
        return tree
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UserError(f"{origin}, line {line}: {error.problem}") from None
    except yaml.YAMLError as error:
        raise UserError(f"{origin} is not UTF-8 text: {str(error).splitlines()[0]}") from None
    except RecursionError:
        raise UserError(f"{origin} is nested too deeply") from None
