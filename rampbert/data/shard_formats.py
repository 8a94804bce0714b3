"""Parse shard headers: headerless uint16, .npy, llm.c, or Megatron's .bin with its .idx."""

import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rampbert.data.preprocessing.sources import DECOMPRESSORS, get_source_format
from rampbert.utils.errors import UserError

LLMC_HEADER_BYTES = 1024
LLMC_DTYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}
LLMC_MAGICS = {20240520, 20240801, 20240522}
MEGATRON_HEADER = struct.Struct("<9sQBQQ")  # magic, version, dtype code, sequence count, document count + 1
MEGATRON_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}


@dataclass(frozen=True)
class Shard:
    """A file with `token_count` contiguous token ids of type `dtype`, starting at byte `offset`."""

    path: Path
    format: str
    token_count: int
    dtype: np.dtype[Any]
    offset: int = 0
    document_count: int | None = None
    prepared_directory: Path | None = None  # whose manifest lists this shard

    @property
    def file_id(self) -> tuple[int, int]:
        """The device and inode, which are equal for all paths and links to one file."""
        status = self.path.stat()
        return status.st_dev, status.st_ino

    def read(self, start: int, count: int) -> NDArray[Any]:
        """Return up to `count` token ids, from token index `start`."""
        count = min(count, self.token_count - start)
        return np.fromfile(self.path, self.dtype, count, offset=self.offset + start * self.dtype.itemsize)


def detect_shard_format(path: Path) -> Shard:
    """Detect the format from the content, not the extension: an undetected header would be read as tokens."""
    with path.open("rb") as file:
        header = file.read(LLMC_HEADER_BYTES)
    index_path = next(filter(Path.exists, [path.with_suffix(".idx"), path.with_suffix(".IDX")]), None)
    if header.startswith(b"\x93NUMPY"):
        shard = _parse_npy(path)
    elif int.from_bytes(header[:4], "little") in LLMC_MAGICS:
        shard = _parse_llmc(path, header)
    elif get_source_format(path) or path.suffix.lower() in (*DECOMPRESSORS, ".npy") or header.startswith(b"PK\x03\x04"):
        raise UserError(f"{path} is not a token shard; pass text to data.sources or to `rampbert prepare`")
    elif index_path:
        shard = _parse_megatron(path, index_path)
    else:
        shard = _parse_headerless(path, header)
    size, expected_size = path.stat().st_size, shard.offset + shard.token_count * shard.dtype.itemsize
    if size != expected_size:
        raise UserError(f"{path} is truncated or corrupt: it has {size:,} bytes, and {expected_size:,} were expected")
    return shard


def _parse_headerless(path: Path, header: bytes) -> Shard:
    ids = np.frombuffer(header[: len(header) // 4 * 4], "<u2")
    if len(ids) >= 128 and np.mean(ids[1::2] <= 3) == 1 and np.mean(ids[0::2] > 3) > 0.2:
        raise UserError(f"{path} has no header, but its ids seem wider than uint16; save it as .npy")
    return Shard(path, "bare", (path.stat().st_size + 1) // 2, np.dtype("<u2"))


def _parse_npy(path: Path) -> Shard:
    try:
        array = np.load(path, mmap_mode="r", allow_pickle=False)
    except Exception as error:  # a corrupt header raises many exception types
        raise UserError(f"{path} is truncated or corrupt: {error}") from None
    if array.dtype.kind not in "iu" or not array.flags.c_contiguous:
        raise UserError(f"{path} must contain integers in C order, not {array.dtype} of shape {array.shape}")
    return Shard(path, "npy", array.size, array.dtype, array.offset)


def _parse_llmc(path: Path, header: bytes) -> Shard:
    magic, version, token_count = struct.unpack_from("<III", header.ljust(12, b"\0"))
    if (magic, version) not in LLMC_DTYPES:
        raise UserError(f"{path} is an llm.c file, but not a token stream (magic {magic}, version {version})")
    return Shard(path, "llm.c", token_count, np.dtype(LLMC_DTYPES[magic, version]), LLMC_HEADER_BYTES)


def _parse_megatron(path: Path, index_path: Path) -> Shard:
    with index_path.open("rb") as file:
        header = file.read(MEGATRON_HEADER.size).ljust(MEGATRON_HEADER.size, b"\0")
    magic, version, dtype_code, sequence_count, boundary_count = MEGATRON_HEADER.unpack(header)
    if magic != b"MMIDIDX\0\0" or version != 1 or dtype_code not in MEGATRON_DTYPES:
        raise UserError(f"{index_path} is not a Megatron index of integer tokens")
    if index_path.stat().st_size < len(header) + 12 * sequence_count + 8 * boundary_count:
        raise UserError(f"{index_path} is truncated")
    dtype, token_count = np.dtype(MEGATRON_DTYPES[dtype_code]), 0
    if sequence_count:  # the last sequence ends the file
        length = np.fromfile(index_path, "<i4", 1, offset=len(header) + 4 * (sequence_count - 1)).item()
        start = np.fromfile(index_path, "<i8", 1, offset=len(header) + 12 * sequence_count - 8).item()
        token_count = start // dtype.itemsize + length
    return Shard(path, "megatron", token_count, dtype, document_count=boundary_count - 1)
