"""Append documents to the shards of a staging directory, and roll back to the last commit after an interruption."""

import json
import os
import sqlite3
import zlib
from contextlib import closing, suppress
from pathlib import Path
from typing import IO, Any

from rampbert.data.preprocessing.documents import SPLITS, DocumentChunk

SHARD_BYTES = 1 << 29
JOURNAL_FILENAME = "journal.sqlite"


def read_committed_state(directory: Path) -> dict[str, Any] | None:
    """Return the ShardWriter state of the last commit in `directory`, or None if there is none."""
    if not (path := directory / JOURNAL_FILENAME).exists():
        return None
    with closing(sqlite3.connect(path)) as journal, suppress(sqlite3.OperationalError, StopIteration):
        return json.loads(next(journal.execute("SELECT json FROM state"))[0])
    return None


class ShardWriter:
    """Writes the shards of all splits. An SQLite journal commits `state` and the documents' digests atomically."""

    def __init__(self, directory: Path, separator: bytes, deduplicate: bool) -> None:
        self.directory, self.separator, self.deduplicate = directory, separator, deduplicate
        self.journal = sqlite3.connect(directory / JOURNAL_FILENAME)
        self.journal.execute("CREATE TABLE IF NOT EXISTS seen (digest BLOB PRIMARY KEY) WITHOUT ROWID")
        self.journal.execute("CREATE TABLE IF NOT EXISTS state (id PRIMARY KEY, json)")
        self.state: dict[str, Any] = read_committed_state(directory) or {
            "shard_bytes": {split: [0] for split in SPLITS},
            "documents": dict.fromkeys(SPLITS, 0),
            "skipped_records": 0,
            "duplicates": 0,
            "source": 0,  # index of the current source
            "pieces": 0,  # chunks consumed from it
            "checksum": 0,  # CRC32 of their digests
        }
        self.files = {split: self._open_last_shard(split) for split in SPLITS}
        self.pending_bytes = 0  # of the incomplete document

    def write(self, source_index: int, chunk: DocumentChunk, ids: bytes) -> None:
        """Append a chunk's token ids. After a document's last chunk, add the separator, or drop a duplicate."""
        state, file = self.state, self.files[chunk.split]
        if source_index != state["source"]:
            state |= {"source": source_index, "pieces": 0, "checksum": 0}
        state["pieces"] += 1
        state["checksum"] = zlib.crc32(chunk.digest, state["checksum"])
        self.pending_bytes += file.write(ids)
        if not chunk.ends_document:
            return

        sizes = state["shard_bytes"][chunk.split]
        if not self.pending_bytes:
            state["skipped_records"] += 1
        elif self.deduplicate and not self._insert_digest(chunk.digest):
            state["duplicates"] += 1
            file.truncate(sizes[-1])
        else:
            sizes[-1] += self.pending_bytes + file.write(self.separator)
            state["documents"][chunk.split] += 1
        self.pending_bytes = 0
        if sizes[-1] >= SHARD_BYTES:
            self._sync_to_disk(file)
            file.close()
            sizes.append(0)
            self.files[chunk.split] = self._open_last_shard(chunk.split)

    def commit(self) -> None:
        """Sync the shards and commit the journal. Call only between documents."""
        for file in self.files.values():
            self._sync_to_disk(file)
        self.journal.execute("REPLACE INTO state VALUES (0, ?)", [json.dumps(self.state)])
        self.journal.commit()

    def close(self) -> None:
        """Close the journal and the shards without committing."""
        self.journal.close()
        for file in self.files.values():
            file.close()

    def _insert_digest(self, digest: bytes) -> bool:
        """Return whether `digest` was new."""
        return self.journal.execute("INSERT OR IGNORE INTO seen VALUES (?)", [digest[:16]]).rowcount == 1

    def _open_last_shard(self, split: str) -> IO[bytes]:
        """Open the split's last shard for appending, and discard the data written after the last commit."""
        sizes = self.state["shard_bytes"][split]
        (self.directory / split).mkdir(exist_ok=True)
        for path in (self.directory / split).iterdir():
            if int(path.stem) >= len(sizes):
                path.unlink()
        file = (self.directory / split / f"{len(sizes) - 1:05}.bin").open("ab", buffering=1 << 20)
        file.truncate(sizes[-1])
        return file

    @staticmethod
    def _sync_to_disk(file: IO[bytes]) -> None:
        file.flush()
        os.fsync(file.fileno())
