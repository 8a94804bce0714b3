"""Detect the document unit where the extension does not determine it: record, article, file, paragraph or line."""

import re
from contextlib import closing
from itertools import pairwise
from pathlib import Path

from rampbert.config import DataConfig
from rampbert.data.preprocessing.discovery import MAX_LISTED_FILES, is_source_code
from rampbert.data.preprocessing.sources import Source
from rampbert.utils.logging import log_info

HEAD_CHARS = 1 << 14
WRAP_WIDTHS = range(40, 133)
MAX_PARAGRAPH_LINES = 40  # on average; with fewer blank lines than that, they do not mark paragraphs
MIN_WRAPPED_LINES = 8
_SENTENCE_END = re.compile(r"""[.!?…।。؟]["'”’)]*(?=\s|$)""")


def detect_layouts(sources: list[Source], config: DataConfig) -> None:
    """Set the `format` and `document_unit` of each plain text source."""
    wrapped_names: dict[str, list[str]] = {"paragraph": [], "line": []}
    for source in [source for source in sources if source.format == "text"]:
        source.document_unit = config.documents or "line"
        if source.version == 1 or source.is_pipe:
            continue
        if is_source_code(Path(source.name)):
            source.document_unit = config.documents or "file"
            continue
        head = _read_head(source)
        if head.startswith("<doc id="):
            source.format = "wiki"
        elif re.match(rf'\{{(\s*".*[\s,])?\s*"{re.escape(config.text_column)}"\s*:', head.partition("\n")[0], re.I):
            source.format = "json"
        elif not config.documents and is_hard_wrapped(lines := list(map(str.rstrip, head.split("\n")))):
            source.document_unit = "paragraph" if MAX_PARAGRAPH_LINES * lines[:-1].count("") >= len(lines) else "line"
            wrapped_names[source.document_unit].append(source.name)
    for unit, names in wrapped_names.items():
        if names:
            log_info(
                f"hard-wrapped prose in {len(names):,} file(s) ({', '.join(names[:MAX_LISTED_FILES])}): each "
                f"{unit} is read as one document; --documents (data.documents) selects line, paragraph or file"
            )


def is_hard_wrapped(lines: list[str]) -> bool:
    """Whether most line breaks inside paragraphs fall in mid-sentence, close to one common width."""
    breaks = [(line, next_line) for line, next_line in pairwise(lines) if line and next_line]
    if len(breaks) < MIN_WRAPPED_LINES or not any(map(_SENTENCE_END.search, lines)):
        return False
    width = sorted(len(line) for line, _ in breaks)[len(breaks) * 9 // 10]
    wrapped_count = sum(
        len(line) + len(next_line.split()[0]) >= 0.85 * width
        and " " in line
        and not any(match.end() == len(line) for match in _SENTENCE_END.finditer(line))
        for line, next_line in breaks
    )
    first_characters = [next_line.lstrip()[0] for _, next_line in breaks]
    continued_count = sum(character.isalpha() and not character.isupper() for character in first_characters)
    return width in WRAP_WIDTHS and wrapped_count >= 0.6 * len(breaks) and continued_count >= 0.3 * len(breaks)


def _read_head(source: Source) -> str:
    """Return about HEAD_CHARS characters, starting at the first non-blank line."""
    head = ""
    with closing(source.read_lines(HEAD_CHARS)) as chunks:
        for _, chunk in chunks:
            if len(head := (head + chunk).lstrip()) >= HEAD_CHARS:
                break
    return head
