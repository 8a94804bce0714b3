"""Verify a checkpoint's files against the checksums in its state.json."""

import zlib
from collections.abc import Collection
from pathlib import Path

from rampbert.utils.errors import UserError
from rampbert.utils.filesystem import read_json

STATE_FILENAME = "state.json"


class CorruptCheckpointError(UserError):
    pass


def compute_checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            checksum = zlib.crc32(block, checksum)
    return checksum


def verify_checksums(directory: Path, names: Collection[str], rank: int = 0, world_size: int = 1) -> None:
    """Verify the files called `names`, and those in directories called so; of them, only this rank's fraction.

    A model directory that is no checkpoint has no checksums, and passes.
    """
    checksums = read_json(directory / STATE_FILENAME).get("files", {}) if (directory / STATE_FILENAME).exists() else {}
    for name in [name for name in checksums if name.partition("/")[0] in names][rank::world_size]:
        if not (path := directory / name).is_file() or compute_checksum(path) != checksums[name]:
            raise CorruptCheckpointError(
                f"{path} is corrupt or missing: it does not match its checksum in {STATE_FILENAME}"
            )
