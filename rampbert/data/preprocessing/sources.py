"""Text sources: files, pipes and Hub datasets, with transparent decompression."""

import bz2
import gzip
import io
import lzma
import uuid
import zlib
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Self

from rampbert.utils.errors import UserError
from rampbert.utils.paths import find_files

HUB_PREFIX = "hf:"
BOM = "\ufeff"
FORMATS = {
    **dict.fromkeys([".txt", ".text", ".md"], "text"),
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], "json"),
    **dict.fromkeys([".parquet", ".pq"], "parquet"),
    **dict.fromkeys([".arrow", ".feather"], "arrow"),
    ".csv": "csv",
    ".tsv": "tsv",
}
# The rules that turn sources into split documents. A stored run keeps the version that it started with. Version 1 reads
# only the extensions in FORMATS, strips indentation, hashes exact text, and encodes every special token as text.
PREPARATION_VERSION = 2
VERSION_2_WITH_VERSION_1_SPLIT = 102  # for a child of a version 1 run, on that run's text and more


def _open_zstd(raw: IO[bytes]) -> IO[bytes]:
    import pyarrow

    return io.BufferedReader(pyarrow.CompressedInputStream(raw, "zstd"))


DECOMPRESSORS: dict[str, Callable[[IO[bytes]], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstd,
    ".zstd": _open_zstd,
}


@dataclass
class Source:
    """One input file, pipe or Hub dataset. `format` is a value of FORMATS, "wiki" or "hub"."""

    name: str
    format: str
    size: int = 0  # in bytes; unknown for a streamed dataset
    document_unit: str = "line"  # of plain text: line, paragraph or file
    version: int = PREPARATION_VERSION
    _raw_file: IO[bytes] | None = None

    @classmethod
    def from_file(cls, path: Path, version: int = PREPARATION_VERSION) -> Self:
        """Create a source whose format follows from the extension, and defaults to plain text."""
        return cls(str(path), get_source_format(path) or "text", path.stat().st_size, version=version)

    @property
    def is_pipe(self) -> bool:
        """Whether the content can be read only once."""
        return self.format != "hub" and not Path(self.name).is_file()

    def get_signature(self) -> list[Any]:
        """Return a cache key that needs no read: paths, sizes and modification times. A pipe's is always new."""
        if self.is_pipe:
            return [uuid.uuid4().hex]
        path = Path(self.name.removeprefix(HUB_PREFIX).partition(":")[0] if self.format == "hub" else self.name)
        files = find_files(path, Path.is_file) if path.exists() else []
        stats = [[str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns] for file in files]
        return [self.name, *stats] if self.format == "hub" else stats

    def get_bytes_read(self) -> int:
        """Return the offset in the raw file, or its size if it is not open."""
        return self._raw_file.tell() if self._raw_file and not self._raw_file.closed and self.size else self.size

    @contextmanager
    def open_bytes(self) -> Iterator[IO[bytes]]:
        """Open the decompressed content. I/O and decompression errors become UserError."""
        decompress = DECOMPRESSORS.get(Path(self.name).suffix.lower(), lambda raw: raw)
        if self._raw_file and self.is_pipe:
            raise UserError(f"{self.name} is a pipe, and would have to be read twice; save its content to a file")
        try:
            with open(self.name, "rb") as self._raw_file:
                yield decompress(self._raw_file)
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            raise UserError(f"cannot read {self.name}: {error}") from None

    def read_lines(self, max_chars: int) -> Generator[tuple[int, str], None, None]:
        """Yield (line number, text). A line longer than `max_chars` is split into chunks with the same number."""
        line_number, is_line_start = 1, True
        # Undecodable bytes become surrogates, so that the error can name their line.
        with self.open_bytes() as raw, io.TextIOWrapper(raw, "utf-8", "surrogateescape") as file:
            while chunk := file.readline(max_chars):
                if "\0" in chunk or not is_encodable(chunk):
                    cause = "a NUL byte, as in UTF-16 or binary data" if "\0" in chunk else "a byte of another encoding"
                    raise UserError(f"{self.name}, line {line_number}: not valid UTF-8 text ({cause})")
                yield line_number, chunk.lstrip(BOM) if is_line_start else chunk
                is_line_start = chunk.endswith("\n")
                line_number += is_line_start


def strip_compression_suffix(path: Path) -> Path:
    """Turn a.txt.gz into a.txt, and leave a.txt unchanged."""
    return path.with_suffix("") if path.suffix.lower() in DECOMPRESSORS else path


def get_source_format(path: Path) -> str | None:
    """Return the format that the extension indicates, or None if it is unknown."""
    return FORMATS.get(strip_compression_suffix(path).suffix.lower())


def is_encodable(text: str) -> bool:
    """Whether `text` can be encoded as UTF-8, which surrogates cannot."""
    try:
        return text.isascii() or all(text[start : start + 2**20].encode() for start in range(0, len(text), 2**20))
    except UnicodeEncodeError:
        return False
