"""Read a source as documents, in chunks of bounded size, and assign each document to a split."""

import hashlib
import re
import unicodedata
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from rampbert.config import DataConfig
from rampbert.data.preprocessing.readers import read_records
from rampbert.data.preprocessing.sources import BOM, VERSION_2_WITH_VERSION_1_SPLIT, Source, is_encodable
from rampbert.utils.errors import UserError

CHUNK_CHARS = 1 << 16
SPLITS = ("train", "val", "test")
DEFAULT_SPLIT = [949.0, 50.0, 1.0]
HASHED_CHARS = 4096  # longer than a licence header, and cheap to hash
HASH_RANGE = 1 << 48
# The default split gives validation this many bytes, or this fraction of a smaller corpus.
MIN_VALIDATION_BYTES = 1 << 15
MIN_VALIDATION_FRACTION = 0.02
_LAST_WORD_END_PATTERNS = [re.compile(r".*\S(?= )", re.DOTALL), re.compile(r".*\S(?=\s)", re.DOTALL)]
type Fragments = Iterator[tuple[str, bool]]  # text, and whether it ends its document


class DocumentChunk(NamedTuple):
    """At most CHUNK_CHARS consecutive characters of one document."""

    text: bytes  # UTF-8. A record without text is one empty chunk.
    split: str
    digest: bytes  # of the document up to and including this chunk
    ends_document: bool
    split_hash: int


def read_document_chunks(source: Source, config: DataConfig) -> Iterator[DocumentChunk]:
    """Yield the source's chunks. Splits are by text hash, so duplicates share one, and new data reassigns nothing."""
    boundaries = _compute_split_boundaries(config.split or DEFAULT_SPLIT)
    read_fragments = {"text": _read_plain_text, "wiki": _read_wiki_articles}.get(source.format)
    fragments = read_fragments(source) if read_fragments else _read_text_column(source, config.text_column)
    digest = b""
    for text, ends_document in split_into_chunks(fragments, keep_indentation=source.version > 1):
        encoded, is_first = text.encode(), not digest
        digest = hashlib.sha1(digest + encoded).digest()
        if is_first:
            if source.version in (1, VERSION_2_WITH_VERSION_1_SPLIT):
                split_hash = int.from_bytes(hashlib.sha1(text.lstrip().encode()).digest()[:6])
            else:
                split_hash = compute_split_hash(text)
        yield DocumentChunk(encoded, SPLITS[bisect_right(boundaries, split_hash)], digest, ends_document, split_hash)
        if ends_document:
            digest = b""


def normalize_for_comparison(text: str) -> str:
    """Remove differences in case, whitespace and Unicode normalization form."""
    if not text.isascii():
        text = unicodedata.normalize("NFKD", text).upper()  # upper() first, to unify Turkish dotless i with I
    return "".join(text.casefold().split())


def compute_split_hash(text: str) -> int:
    """Hash the first HASHED_CHARS normalized characters to an integer below HASH_RANGE."""
    normalized = normalize_for_comparison(text[: HASHED_CHARS * 3 // 2])
    if len(normalized) < HASHED_CHARS + 64 < len(text):  # the margin covers combining marks that the slice dropped
        normalized = normalize_for_comparison(text)
    return int.from_bytes(hashlib.sha1(normalized[:HASHED_CHARS].encode()).digest()[:6])


def choose_default_split(sources: list[Source], config: DataConfig) -> list[float]:
    """Return DEFAULT_SPLIT, with a wider validation range if a corpus of few documents would leave it too small."""
    if any(source.is_pipe for source in sources):
        return DEFAULT_SPLIT
    train_bytes: Counter[int] = Counter()  # by split hash
    validation_bytes = 0
    for chunk in (chunk for source in sources for chunk in read_document_chunks(source, config)):
        if chunk.split == "train":
            train_bytes[chunk.split_hash] += len(chunk.text)
        elif chunk.split == "val" and (validation_bytes := validation_bytes + len(chunk.text)) >= MIN_VALIDATION_BYTES:
            return DEFAULT_SPLIT

    total_bytes, weights = validation_bytes + train_bytes.total(), DEFAULT_SPLIT
    test_start = _compute_split_boundaries(DEFAULT_SPLIT)[1]
    for split_hash in sorted(train_bytes, reverse=True) if total_bytes >= 2 * MIN_VALIDATION_BYTES else []:
        is_enough = validation_bytes >= min(MIN_VALIDATION_BYTES, MIN_VALIDATION_FRACTION * total_bytes)
        if is_enough or (validation_bytes := validation_bytes + train_bytes[split_hash]) > total_bytes / 2:
            break
        weights = [split_hash - 0.5, test_start - split_hash + 0.5, HASH_RANGE - test_start]
    return weights


def _compute_split_boundaries(weights: Sequence[float]) -> list[float]:
    """Return the hash values at which the val and test splits start."""
    return [HASH_RANGE * cumulative / sum(weights) for cumulative in accumulate(weights)][:-1]


def split_into_chunks(fragments: Fragments, keep_indentation: bool) -> Fragments:
    """Join the fragments into stripped documents, and split those between words into chunks of at most CHUNK_CHARS."""
    buffer = ""
    for text, ends_document in fragments:
        if not buffer:
            indentation_end = len(text) - len(text.lstrip())
            text = text[text.rfind("\n", 0, indentation_end) + 1 if keep_indentation else indentation_end :]
        buffer = (buffer + text).rstrip() if ends_document else buffer + text
        start = 0
        while len(buffer) - start > (CHUNK_CHARS if ends_document else 2 * CHUNK_CHARS):
            end = _find_chunk_end(buffer, start)
            yield buffer[start:end], False
            start = end
        buffer = buffer[start:]
        if ends_document:
            yield buffer, True
            buffer = ""


def _find_chunk_end(text: str, start: int) -> int:
    """End just before whitespace if possible, so that the chunks tokenize to the same ids as the whole document."""
    matches = (pattern.match(text, start, start + CHUNK_CHARS) for pattern in _LAST_WORD_END_PATTERNS)
    return next((match.end() for match in matches if match), start + CHUNK_CHARS)


def _read_plain_text(source: Source) -> Fragments:
    at_line_start, in_document, unit = True, False, source.document_unit
    for _, chunk in source.read_lines(CHUNK_CHARS):
        is_blank, ends_line = not chunk or chunk.isspace(), chunk.endswith("\n")
        ends_document = ends_line and (unit == "line" or (unit == "paragraph" and at_line_start and is_blank))
        if in_document or not is_blank:
            yield chunk, ends_document
            in_document = not ends_document
        at_line_start = ends_line
    if in_document:
        yield "", True


def _read_wiki_articles(source: Source) -> Fragments:
    """Parse WikiExtractor's default output: each article is between a `<doc ...>` line and a `</doc>` line."""
    in_article = False
    for line_number, chunk in source.read_lines(CHUNK_CHARS):
        tag = chunk.strip()
        if tag.startswith("<doc id=") and not in_article:
            in_article = True
        elif tag.startswith("<doc id=") or (tag and not in_article):
            raise UserError(f"{source.name}, line {line_number}: expected {'</doc>' if in_article else '<doc id=...>'}")
        elif in_article:
            in_article = tag != "</doc>"
            yield chunk if in_article else "", not in_article
    if in_article:
        raise UserError(f"{source.name} is truncated: its last article has no </doc>")


def _read_text_column(source: Source, column: str) -> Fragments:
    unit = "line" if source.format in ("json", "csv", "tsv") else "row"
    for record_number, (value,) in read_records(source, [column]):
        if value is not None and not isinstance(value, str):
            raise UserError(f"{source.name}, {unit} {record_number}: {column!r} is a {type(value).__name__}, not text")
        text = (value or "").lstrip(BOM).replace("\r\n", "\n")
        if not is_encodable(text):
            raise UserError(f"{source.name}, {unit} {record_number}: not valid UTF-8 text")
        yield text, True
