"""Resolve the config's `data` section to shards and their tokenizer, preparing text on first use."""

import os
import zlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from filelock import FileLock
from tokenizers import Tokenizer

from rampbert.config import DataConfig, DatasetConfig
from rampbert.data.datasets import check_tokenizer
from rampbert.data.mixing import Mixture, describe_mixture
from rampbert.data.preprocessing.discovery import find_sources
from rampbert.data.preprocessing.documents import DEFAULT_SPLIT, SPLITS
from rampbert.data.preprocessing.prepare import compute_preprocessing_hash, prepare_directory
from rampbert.data.preprocessing.sources import PREPARATION_VERSION
from rampbert.data.shard_formats import Shard
from rampbert.data.shards import (
    find_paths_with_split,
    find_shards,
    get_prepared_directories,
    group_files_by_split,
    is_prepared,
    is_shard_name,
    read_manifest,
)
from rampbert.data.tokenizer import compute_tokenizer_fingerprint, load_tokenizer
from rampbert.utils.errors import UserError
from rampbert.utils.filesystem import compute_json_hash, get_cache_directory
from rampbert.utils.logging import log_info
from rampbert.utils.paths import find_files, to_path_strings, to_paths

MAX_HASHED_TOKENS = 1 << 26
BLOCK_TOKENS = 1 << 17


@dataclass
class Corpus:
    """The resolved data of a run: the shard paths of every split, and their tokenizer."""

    tokenizer: Tokenizer
    mix: Mixture  # includes the val and test paths that were discovered
    tokenizer_name: str
    preparation_version: int


@dataclass(frozen=True)
class PinnedPreprocessing:
    """The data settings pinned by a run's first start or by its parent run, which override the current defaults."""

    model_directory: Path  # contains the tokenizer
    preparation_version: int = PREPARATION_VERSION


def open_corpus(config: DataConfig, stored: PinnedPreprocessing | None = None) -> Corpus:
    """Find the shards of every split and load their tokenizer. Text in `config.sources` is prepared into the cache."""
    if not (config.sources or config.train_path or config.mix):
        raise UserError("there is no data: set data.sources (text), data.train_path (shards) or data.mix")
    version, mix = stored.preparation_version if stored else PREPARATION_VERSION, config.mix
    if not mix:
        held_out = {split: to_path_strings(getattr(config, f"{split}_path") or []) for split in ("val", "test")}
        for split, paths in held_out.items():
            find_shards(paths, split)  # report a missing file before the slow preprocessing
        train_path = config.train_path or _prepare_in_cache(config, stored, version)
        mix = {"": DatasetConfig(to_path_strings(train_path), held_out["val"], held_out["test"])}
    mix = _expand_globs(mix) if version == 1 else mix
    mix = _exclude_held_out_files({name: _add_held_out_paths(entry) for name, entry in mix.items()}, version)

    _report_inferred_splits(mix)

    shards = [shard for split in SPLITS for shard in list_shards(mix, split)]
    prepared_directory = next(iter(get_prepared_directories(shards)), None)
    source = config.tokenizer or prepared_directory or (stored.model_directory if stored else None)
    if source is None:
        raise UserError(f"{describe_mixture(mix)} is not a prepared directory, so set data.tokenizer to its tokenizer")
    tokenizer = load_tokenizer(source, config.cased if config.tokenizer and version > 1 else None)
    check_tokenizer(shards, tokenizer, str(source))
    # With equal vocabularies the normalizers may still differ, and the export needs the one that produced the shards.
    return Corpus(load_tokenizer(prepared_directory) if prepared_directory else tokenizer, mix, str(source), version)


def get_absolute_paths(mix: Mixture) -> dict[str, dict[str, Any]]:
    """The mixture as a run records it, so that its shards can be found from any working directory."""
    return {
        name: {f"{split}_path": list(map(os.path.abspath, getattr(entry, f"{split}_path"))) for split in SPLITS}
        | {"weight": entry.weight}
        for name, entry in mix.items()
    }


def _report_inferred_splits(mix: Mixture) -> None:
    """Name each file under a training path that its name keeps out of training."""
    held_out = {shard.path.resolve() for split in ("val", "test") for shard in list_shards(mix, split)}
    for path in (path for entry in mix.values() for path in to_paths(entry.train_path) if not is_prepared(path)):
        groups = group_files_by_split(path)
        for split in ("val", "test") if len(groups) > 1 else ():
            for file in groups.get(split, []):
                role = f"{split} data" if file.resolve() in held_out else f"unused, since data.{split}_path is set"
                log_info(f"by its name, {file} is {role}; to train on it, name it in data.train_path")


def _add_held_out_paths(entry: DatasetConfig) -> DatasetConfig:
    """Default the val and test paths to the training paths that also contain those splits."""
    val_path = entry.val_path or find_paths_with_split(entry.train_path, "val")
    test_path = entry.test_path or find_paths_with_split(entry.train_path, "test")
    return replace(entry, val_path=val_path, test_path=test_path)


def _exclude_held_out_files(mix: Mixture, version: int) -> Mixture:
    held_out = {shard.file_id for split in ("val", "test") for shard in list_shards(mix, split)}
    mix = dict(mix)
    for name, entry in mix.items():
        shards = find_shards(entry.train_path)
        excluded = [str(shard.path) for shard in shards if shard.file_id in held_out]
        if excluded and version == 1:
            log_info(f"this run started with {excluded[0]} in both its training and held-out data; it stays in both")
        elif len(excluded) == len(shards):
            raise UserError(f"every training file is also held out by data.val_path or data.test_path: {excluded[0]}")
        elif excluded:
            log_info(f"{len(excluded):,} held-out file(s) are excluded from training: {', '.join(excluded):.200}")
            mix[name] = replace(entry, train_path=[str(s.path) for s in shards if s.file_id not in held_out])
    return mix


def _expand_globs(mix: Mixture) -> Mixture:
    """In preparation version 1, a glob selects all of its matches, regardless of the split in their names."""

    def expand(paths: list[str]) -> list[str]:
        matches = ([path] if path.exists() else find_files(path, is_shard_name) for path in to_paths(paths))
        return [str(file) for files in matches for file in files]

    return {
        name: DatasetConfig(expand(entry.train_path), expand(entry.val_path), expand(entry.test_path), entry.weight)
        for name, entry in mix.items()
    }


def compute_data_fingerprint(corpus: Corpus) -> dict[str, str]:
    """Return the hashes that a resume verifies, by config key. They exclude paths, so the data can be moved."""
    fingerprint = {
        "data.tokenizer": compute_tokenizer_fingerprint(corpus.tokenizer),
        "data.mix": compute_json_hash([[name, entry.weight] for name, entry in corpus.mix.items()]),
    }
    for split in SPLITS:
        fingerprint[f"data.{split}_path (or data.sources)"] = _hash_shard_contents(list_shards(corpus.mix, split))
    return fingerprint


def list_shards(mix: Mixture, split: str) -> list[Shard]:
    """Return the shards of one split, across all datasets of the mixture."""
    return [shard for entry in mix.values() for shard in find_shards(getattr(entry, f"{split}_path"), split)]


def _hash_shard_contents(shards: list[Shard]) -> str:
    """Hash every shard's length and tokens: all of a small corpus, and evenly spaced blocks of a large one."""
    checksum, stride = 0, BLOCK_TOKENS * (1 + sum(shard.token_count for shard in shards) // MAX_HASHED_TOKENS)
    for shard in shards:
        for start in range(0, shard.token_count, stride):
            checksum = zlib.crc32(shard.read(start, BLOCK_TOKENS).data, checksum)
    return compute_json_hash([checksum, [shard.token_count for shard in shards]])


def _prepare_in_cache(config: DataConfig, stored: PinnedPreprocessing | None, version: int) -> Path:
    """Return the cached prepared directory for the current sources and settings, creating it if necessary."""
    sources, _ = find_sources(config, version)
    if pipe := next((source for source in sources if source.is_pipe), None):
        raise UserError(f"{pipe.name} is a pipe, which a run would read twice; set data.sources to a file")
    directory = get_cache_directory() / "prepared" / compute_preprocessing_hash(config, sources, version)
    if stored and not (
        is_prepared(directory)
        and read_manifest(directory)["tokenizer"]
        == compute_tokenizer_fingerprint(load_tokenizer(stored.model_directory))
    ):
        config = replace(config, tokenizer=str(stored.model_directory), max_unknown_fraction=1)
        directory = get_cache_directory() / "prepared" / compute_preprocessing_hash(config, sources, version)
    if not is_prepared(directory):
        with FileLock(directory.with_suffix(".lock")):  # sweep trials that start together prepare once
            log_info(f"preparing {', '.join(config.sources)} into {directory}")
            prepare_directory(config, directory, version)

    splits = read_manifest(directory)["parts"]
    for split, is_required in [("train", True), ("val", (config.split or DEFAULT_SPLIT)[1] and not config.val_path)]:
        if is_required and not splits[split]["tokens"]:
            document_count = sum(counts["documents"] for counts in splits.values())
            raise UserError(
                f"{', '.join(config.sources)}: none of the {document_count} documents is in the {split} split; "
                "add text, or change data.documents or data.split (1,0,0 trains without validation)"
            )
    return directory
