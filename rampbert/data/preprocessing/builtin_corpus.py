"""`builtin:docstrings`: real text that needs no network, from the installed Python, numpy and torch."""

import json
import re
import sys
import sysconfig
import textwrap
from collections.abc import Iterator
from importlib.metadata import distribution, version
from pathlib import Path

from rampbert.utils.filesystem import compute_json_hash, get_cache_directory, write_text
from rampbert.utils.logging import log_info

NAME = "builtin:docstrings"
PACKAGES = ("numpy", "torch")

_TRIPLE_QUOTED = re.compile(r'"""(.*?)"""', re.DOTALL)
_MARKUP = re.compile(r":[a-z:]+:(?=`)|[`*~]")
_WORD = re.compile(r"""[("']?[A-Za-z][a-z'-]*[)"']?[.,;:?]?""")


def get_corpus_file() -> Path:
    """Return a cached JSON Lines file of docstrings. Paragraphs are deduplicated, so none leaks across splits."""
    path = get_cache_directory() / f"docstrings-{compute_json_hash([sys.version, *map(version, PACKAGES)])}.jsonl"
    if not path.exists():
        log_info("extracting the docstrings of Python, numpy and torch")
        write_text(path, "".join(json.dumps({"text": text}) + "\n" for text in _extract_documents()))
    return path


def _extract_documents() -> Iterator[str]:
    seen_paragraphs: set[str] = set()
    for file in _find_source_files():
        # A regex is ten times faster than parsing, and also finds the docs that are attached to C functions.
        for docstring in _TRIPLE_QUOTED.findall(file.read_text(encoding="utf-8", errors="replace")):
            new_paragraphs = []
            for paragraph in extract_prose(docstring):
                if paragraph.lower() not in seen_paragraphs:
                    seen_paragraphs.add(paragraph.lower())
                    new_paragraphs.append(paragraph)
            if new_paragraphs:
                yield "\n".join(new_paragraphs)


def extract_prose(docstring: str) -> Iterator[str]:
    """Yield the paragraphs that are mostly natural language, without markup."""
    for paragraph in re.split(r"\n\s*\n", textwrap.dedent(docstring)):
        words = [word for word in _MARKUP.sub("", paragraph).split() if word.strip("-=")]
        plain_word_count = sum(_WORD.fullmatch(word) is not None for word in words)
        if len(words) >= 4 and plain_word_count >= 0.7 * len(words) and ">>>" not in paragraph:
            yield " ".join(words)


def _find_source_files() -> Iterator[Path]:
    roots = [Path(sysconfig.get_path("stdlib")), *(Path(str(distribution(p).locate_file(p))) for p in PACKAGES)]
    for root in roots:
        for entry in sorted(root.iterdir()):
            if entry.name not in ("site-packages", "dist-packages", "test"):
                yield from sorted(entry.rglob("*.py")) if entry.is_dir() else [entry] * (entry.suffix == ".py")
