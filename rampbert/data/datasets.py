"""Map-style datasets of unmasked token sequences, read from disk on demand or loaded into memory."""

import operator
import os
from collections import OrderedDict
from io import FileIO
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from tokenizers import Tokenizer
from torch.utils.data import Dataset

from rampbert.data.shard_formats import Shard
from rampbert.data.shards import find_shards, get_prepared_directories, read_manifest
from rampbert.data.tokenizer import SpecialIds, compute_tokenizer_fingerprint, get_vocab_size
from rampbert.utils.errors import UserError
from rampbert.utils.paths import Paths, to_paths

MAX_OPEN_FILES = 64
type IntArray = NDArray[np.int64]


class EmptyDatasetError(UserError):
    """The shards contain no complete sequence, or no token to predict."""


def check_tokenizer(shards: list[Shard], tokenizer: Tokenizer, tokenizer_name: str) -> None:
    """Raise UserError if a shard's manifest records a different vocabulary from `tokenizer`'s."""
    for directory in get_prepared_directories(shards):
        if read_manifest(directory)["tokenizer"] != compute_tokenizer_fingerprint(tokenizer):
            raise UserError(f"{directory} was made with {directory / 'tokenizer.json'}, not with {tokenizer_name}")


class BERTDataset(Dataset[torch.Tensor]):
    """Unmasked sequences, read from disk on demand. Each is `seq_len` consecutive tokens of one shard, as int64.

    Args:
        path: a prepared directory; or shard files, directories or globs.
        max_seqs: use only the first `max_seqs` sequences. 0 or None: all.
        part: the split to read, if `path` contains several.
        frame_rows: overwrite the first and last token of each sequence with [CLS] and [SEP].
    """

    def __init__(
        self,
        path: Paths,
        tokenizer: Tokenizer,
        seq_len: int,
        max_seqs: int | None = 0,
        *,
        part: str = "train",
        frame_rows: bool = True,
    ) -> None:
        self.name = ", ".join(map(str, to_paths(path)))
        self.shards = find_shards(path, part)
        self.seq_len, self.frame_rows = seq_len, frame_rows
        self.special_ids, self.vocab_size = SpecialIds.from_tokenizer(tokenizer), get_vocab_size(tokenizer)
        self._open_files: OrderedDict[int, FileIO] = OrderedDict()
        self._loaded_shards: list[NDArray[Any]] = []

        # The index of each shard's first sequence, followed by the total.
        self.shard_starts = np.cumsum([0, *(shard.token_count // seq_len for shard in self.shards)])
        self.sequence_count = int(min(self.shard_starts[-1], max_seqs or self.shard_starts[-1]))
        if not self.sequence_count:
            longest = f"the longest {part} shard has {max(shard.token_count for shard in self.shards)} tokens"
            raise EmptyDatasetError(f"{self.name}: {longest}, and a sequence needs {seq_len}")
        check_tokenizer(self.shards, tokenizer, "the given tokenizer")
        # Every read validates its ids. Read an evenly spaced sample now, so that a wrong tokenizer fails early.
        sample_indices = np.linspace(0, self.sequence_count - 1, min(self.sequence_count, 256)).astype(np.int64)
        BERTDataset.read_sequences(self, sample_indices)

    def __len__(self) -> int:
        return self.sequence_count

    def __getitem__(self, index: int) -> torch.Tensor:
        return torch.from_numpy(self.read_sequences(np.array([range(self.sequence_count)[operator.index(index)]]))[0])

    def read_sequences(self, indices: IntArray) -> IntArray:
        """Return the sequences at `indices`, as int64 [len(indices), seq_len]."""
        shard_indices = np.searchsorted(self.shard_starts, indices, side="right") - 1
        local_indices = indices - self.shard_starts[shard_indices]
        sequences = np.empty((len(indices), self.seq_len), np.int64)
        # One read for each range of consecutive sequences in a shard.
        starts = np.flatnonzero((np.diff(indices, prepend=-2) != 1) | (local_indices == 0))
        ranges = np.stack(
            [starts, np.diff(starts, append=len(indices)), shard_indices[starts], local_indices[starts]], 1
        )
        for start, count, shard_index, local_index in ranges.tolist():
            sequences[start : start + count] = self._read_range(shard_index, local_index, count)
        if sequences.size and not 0 <= sequences.min() <= sequences.max() < self.vocab_size:
            i, j = np.argwhere((sequences < 0) | (sequences >= self.vocab_size))[0].tolist()
            path = self.shards[shard_indices[i]].path
            raise UserError(f"{path} contains the id {sequences[i, j]}, but the vocabulary size is {self.vocab_size}")
        if self.frame_rows:
            sequences[:, 0], sequences[:, -1] = self.special_ids.cls, self.special_ids.sep
        return sequences

    def _read_range(self, shard_index: int, local_index: int, count: int) -> NDArray[Any]:
        if self._loaded_shards:
            return self._loaded_shards[shard_index][local_index : local_index + count]
        # pread, not mmap: mapped pages count as process memory, and pread needs no file offset, which forks share.
        shard = self.shards[shard_index]
        if shard_index not in self._open_files:
            if len(self._open_files) == MAX_OPEN_FILES:
                self._open_files.popitem(last=False)[1].close()
            self._open_files[shard_index] = FileIO(shard.path)
        size = self.seq_len * shard.dtype.itemsize
        content = os.pread(self._open_files[shard_index].fileno(), count * size, shard.offset + local_index * size)
        if len(content) < count * size:
            raise UserError(f"{shard.path} was truncated after it was opened")
        return np.frombuffer(content, shard.dtype).reshape(count, -1)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_open_files": OrderedDict()}

    def __del__(self) -> None:
        for file in getattr(self, "_open_files", {}).values():
            file.close()


class InMemoryBERTDataset(BERTDataset):
    """A BERTDataset that loads its sequences into memory at construction."""

    def __init__(self, path: Paths, tokenizer: Tokenizer, seq_len: int, max_seqs: int | None = 0, **options: Any):
        super().__init__(path, tokenizer, seq_len, max_seqs, **options)
        sequence_counts = np.diff(np.minimum(self.shard_starts, self.sequence_count))
        for shard, sequence_count in zip(self.shards, sequence_counts, strict=True):
            self._loaded_shards.append(shard.read(0, sequence_count * seq_len).reshape(-1, seq_len))
