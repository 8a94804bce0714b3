"""Find the shards of one split, and validate those of a prepared directory against its manifest."""

import re
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from rampbert.data.shard_formats import Shard, detect_shard_format
from rampbert.utils.errors import UserError
from rampbert.utils.filesystem import read_json
from rampbert.utils.paths import Paths, find_files, get_search_root, to_paths

FORMAT_VERSION = 2
MANIFEST_FILENAME = "manifest.json"
DTYPES: dict[str, np.dtype[Any]] = {"uint16": np.dtype("<u2"), "uint32": np.dtype("<u4")}
SPLIT_ALIASES = {"train": "train", "val": "val", "valid": "val", "validation": "val", "dev": "val", "test": "test"}


def find_shards(paths: Paths, split: str = "train") -> list[Shard]:
    """Return the shards under `paths`. Only a directory or glob that contains several splits is filtered by `split`."""
    files: dict[Path, Path] = {}
    for path in to_paths(paths):
        splits = group_files_by_split(path)
        split_files = splits.get(split, []) if len(splits) > 1 else next(iter(splits.values()))
        if not split_files:
            raise UserError(f"{path} has no {split} split (0 shards)")
        files |= {file.resolve(): file for file in split_files}
    get_manifest = cache(lambda directory: read_manifest(directory) if is_prepared(directory) else {"shards": {}})

    def open_shard(file: Path) -> Shard:
        for path in (file.absolute(), file.resolve()):  # the shard, or a link to it, may be in the prepared directory
            manifest = get_manifest(path.parent.parent)
            if token_count := manifest["shards"].get(f"{path.parent.name}/{path.name}"):
                dtype = DTYPES[manifest["dtype"]]
                size, expected_size = file.stat().st_size, token_count * dtype.itemsize
                if size != expected_size:
                    raise UserError(f"{file} has {size:,} bytes, but its manifest specifies {expected_size:,}")
                return Shard(file, "bare", token_count, dtype, prepared_directory=path.parent.parent)
        return detect_shard_format(file)

    return list(map(open_shard, files.values()))


def is_shard_name(path: Path) -> bool:
    """Whether `path` has the extension of a token shard."""
    return path.suffix.lower() in (".bin", ".npy")


def group_files_by_split(path: Path) -> dict[str, list[Path]]:
    """Return the shard files under `path`, by split. Without a manifest, a name such as val.bin gives the split."""
    if is_prepared(path):
        names = read_manifest(path)["shards"]
        if missing := [name for name in names if not (path / name).is_file()]:
            raise UserError(f"{path / missing[0]} is missing, though its manifest lists it")
        return {split: [path / name for name in names if name.startswith(split)] for split in ("train", "val", "test")}
    splits: dict[str, list[Path]] = {}
    root = get_search_root(path)
    for file in find_files(path, is_shard_name):
        words = re.findall("[a-z]+", str(file.relative_to(root)).lower())
        split = next((SPLIT_ALIASES[word] for word in reversed(words) if word in SPLIT_ALIASES), "train")
        splits.setdefault(split, []).append(file.with_suffix(".bin") if file.suffix.lower() == ".idx" else file)
    if not splits:
        raise UserError(f"{path} contains no shards (.bin, .npy) (0 files)")
    return splits


def find_paths_with_split(paths: Paths, split: str) -> list[str]:
    """Return those `paths` that contain several splits, including `split`."""
    return [str(path) for path in to_paths(paths) if len(files := group_files_by_split(path)) > 1 and files.get(split)]


def is_prepared(path: Path) -> bool:
    """Whether `path` is an output directory of `rampbert prepare`."""
    return (path / MANIFEST_FILENAME).is_file() and (path / "tokenizer.json").is_file()


def get_prepared_directories(shards: list[Shard]) -> list[Path]:
    """Return the distinct prepared directories that contain `shards`, in order."""
    return list(dict.fromkeys(shard.prepared_directory for shard in shards if shard.prepared_directory))


def read_manifest(directory: Path) -> dict[str, Any]:
    """Read and validate a prepared directory's manifest, adding the keys that format version 1 lacks."""
    manifest = read_json(directory / MANIFEST_FILENAME)
    if (version := manifest.get("format_version")) not in (1, FORMAT_VERSION):
        raise UserError(f"{directory} has format version {version}, and this rampbert reads up to {FORMAT_VERSION}")
    if version == 1:
        manifest |= {"dtype": "uint16", "skipped_files": {}, "unknown_text_fraction": 0.0, "document_unit": "line"}
    if not {"shards", "parts", "tokenizer"} <= set(manifest) or manifest.get("dtype") not in DTYPES:
        raise UserError(f"{directory / MANIFEST_FILENAME} is corrupt")
    return manifest
