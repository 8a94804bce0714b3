"""Expand the user's paths to text sources, and record the reason for every skipped file."""

import re
from collections import Counter
from pathlib import Path

from rampbert.config import DataConfig
from rampbert.data.preprocessing import builtin_corpus
from rampbert.data.preprocessing.readers import read_records
from rampbert.data.preprocessing.sources import (
    DECOMPRESSORS,
    FORMATS,
    HUB_PREFIX,
    PREPARATION_VERSION,
    Source,
    get_source_format,
    strip_compression_suffix,
)
from rampbert.data.shards import is_prepared, is_shard_name
from rampbert.utils.errors import UserError
from rampbert.utils.filesystem import get_cache_directory
from rampbert.utils.paths import FileFinder, find_files
from rampbert.utils.run_layout import RUN_OUTPUT_NAME, RunLayout

CODE_EXTENSIONS = re.compile(
    r"\.(asm|bash|c|cc|cl|clj|cmake|cpp|cs|css|cu|cuh|cxx|dart|el|erl|ex|exs|f|f90|fs|go|groovy|h|hpp|hs|html|java|jl|"
    r"js|jsx|kt|lean|lisp|lua|m|mjs|ml|nim|php|pl|proto|ps1|py|pyi|pyx|r|rb|rs|rst|scala|scm|scss|sh|sol|sql|sv|swift|"
    r"tcl|tex|ts|tsx|v|vhd|vue|zig)",
    re.IGNORECASE,
)
WIKIEXTRACTOR_NAME = re.compile(r"wiki_\d+")
# The metadata files that `datasets` writes next to its data.
DATASET_METADATA_FILES = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"}
MIN_DATASET_BYTES = 1 << 20
MAX_LISTED_FILES = 5


def find_sources(config: DataConfig, version: int = PREPARATION_VERSION) -> tuple[list[Source], dict[str, str]]:
    """Return each source once, in a stable order; and the reason for each skipped path."""
    finder, files = FileFinder(_get_skip_reason), dict[Path, Path]()
    for name in [name for name in config.sources if not name.startswith(HUB_PREFIX)]:
        path = builtin_corpus.get_corpus_file() if name == builtin_corpus.NAME else Path(name).expanduser()
        selected = []
        for match in finder.expand(path):
            selected += _select_files(match, finder, config, version) if match.is_dir() else [match]
        if not selected:
            skipped_text = describe_skipped_files({str(path): reason for path, reason in finder.skipped.items()})
            raise UserError(f"{path} contains no text ({', '.join(FORMATS)}, wiki_NN or source code); {skipped_text}")
        for file in selected:
            files.setdefault(file.resolve(), file)
    sources = [Source.from_file(file, version) for file in files.values()]
    sources += [Source(name, "hub", version=version) for name in config.sources if name.startswith(HUB_PREFIX)]
    skipped = {str(path): reason for path, reason in sorted(finder.skipped.items()) if path.resolve() not in files}
    return sources, skipped


def describe_skipped_files(skipped: dict[str, str]) -> str:
    """Summarize a mapping from path to skip reason, grouped by reason."""
    groups = []
    for reason, count in Counter(skipped.values()).items():
        names = [name for name in skipped if skipped[name] == reason][:MAX_LISTED_FILES]
        groups.append(f"; {reason} ({count:,}): {', '.join(names)}{', ...' * (count > len(names))}")
    return f"skipped {len(skipped):,} path(s){''.join(groups)}"


def is_text_source(name: str) -> bool:
    """Whether a path, glob or dataset name refers to text, as opposed to token shards."""
    if name.startswith(HUB_PREFIX) or name == builtin_corpus.NAME:
        return True
    files = find_files(Path(name).expanduser(), is_shard_name)
    if not files or not files[0].is_file() or get_source_format(files[0]) or files[0].suffix.lower() in DECOMPRESSORS:
        return True
    with files[0].open("rb") as file:  # ids below 256, which every shard has, contain a NUL byte
        return not is_shard_name(files[0]) and b"\0" not in file.read(1 << 16)


def is_source_code(path: Path) -> bool:
    """Whether `path` has a source code extension, ignoring a compression suffix."""
    return bool(CODE_EXTENSIONS.fullmatch(strip_compression_suffix(path).suffix))


def _get_skip_reason(path: Path) -> str | None:
    if (
        RUN_OUTPUT_NAME.fullmatch(path.name) and RunLayout(path.parent).holds_run()
    ):  # the source root is a run directory
        return "written by rampbert"
    if path.is_dir() and (
        is_prepared(path) or RunLayout(path).holds_run() or path.resolve() == get_cache_directory().resolve()
    ):
        return "written by rampbert"
    return "a model directory" if path.is_dir() and (path / "model.safetensors").is_file() else None


def _select_files(directory: Path, finder: FileFinder, config: DataConfig, version: int) -> list[Path]:
    files = finder.list_files(directory)
    if version == 1:
        unread = [file for file in files if not get_source_format(file) or file.name in DATASET_METADATA_FILES]
        finder.skipped |= dict.fromkeys(unread, "not read by the rules that this run started with")
        return [file for file in files if file not in finder.skipped]
    code_files = set(filter(is_source_code, files))
    record_files = set(filter(_is_record_file, files))
    is_source_tree = len(code_files) > len(record_files)
    code_bytes = sum(file.stat().st_size for file in code_files)
    for file in files:
        if not (get_source_format(file) or file in code_files or file in record_files):
            finder.skipped[file] = "unknown extension (read only if named or matched by a glob)"
        elif file.name in DATASET_METADATA_FILES:
            finder.skipped[file] = "dataset metadata"
        elif record_files and not is_source_tree and file.parent == directory and file.stem.lower() == "readme":
            finder.skipped[file] = "dataset description"
        elif (
            code_files
            and file.suffix.lower() in (".json", ".csv", ".tsv")  # project files such as package.json
            and (is_source_tree or file.suffix.lower() == ".json")
            and file.stat().st_size <= max(code_bytes, MIN_DATASET_BYTES)  # a larger one is the dataset itself
            and not _has_text_records(file, config)
        ):
            finder.skipped[file] = f"no records with the field {config.text_column!r}"
    return [file for file in files if file not in finder.skipped]


def _is_record_file(path: Path) -> bool:
    is_wiki_file = WIKIEXTRACTOR_NAME.fullmatch(strip_compression_suffix(path).name)
    return bool(is_wiki_file) or get_source_format(path) not in (None, "text")


def _has_text_records(path: Path, config: DataConfig) -> bool:
    try:
        return any(read_records(Source.from_file(path), [config.text_column]))
    except UserError:
        return False
