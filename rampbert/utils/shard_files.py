"""Read and write rectangular chunks of tensors, in the safetensors format of `torch.distributed.checkpoint`.

A chunk is stored under its tensor's name with its offsets, so a reader may divide the tensors differently from the
writers. The storage classes are called directly: `dcp.save` and `dcp.load` allow one chunk of a tensor on each rank,
and tensor parallelism gives a rank three of a QKV weight. `dcp.load` reads the result.
"""

from collections.abc import Iterable, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

MAX_FILE_BYTES = 1 << 26  # unless one chunk is larger; the writer serializes a whole file in memory


class Chunk(NamedTuple):
    """`tensor` is the region that starts at `offsets`, of the tensor called `name`."""

    name: str
    offsets: tuple[int, ...]
    tensor: Tensor

    @property
    def region(self) -> tuple[slice, ...]:
        return _get_region(self.offsets, self.tensor.shape)


def list_whole_chunks(tensors: dict[str, Tensor]) -> list[Chunk]:
    return [Chunk(name, (0,) * tensor.ndim, tensor) for name, tensor in tensors.items()]


def write_chunks(chunks: Iterable[Chunk], directory: Path, rank: int) -> list[Path]:
    """Write CPU `chunks` to files in `directory` that are named for `rank`, and return their paths."""
    from torch.distributed.checkpoint import HuggingFaceStorageWriter, SavePlan

    directory.mkdir(exist_ok=True)
    writer, files, paths = HuggingFaceStorageWriter(str(directory)), _group_into_files(chunks), []
    writer.per_thread_copy_ahead = 0  # its copies from a GPU would wait for the default device
    for number, file_chunks in enumerate(files, start=1):
        file_numbers = dict.fromkeys(file_chunks, number) | {"": len(files)}  # the largest is the name's "of-N"
        items = list(map(_create_write_item, file_chunks.values()))
        plan = SavePlan(items, storage_data={"shard_index": rank + 1, "fqn_to_index_mapping": file_numbers})
        tensors = {name: chunk.tensor.clone() for name, chunk in file_chunks.items()}  # safetensors rejects aliases
        planner: Any = SimpleNamespace(resolve_data=lambda item, tensors=tensors: tensors[item.index.fqn])
        paths.append(directory / writer.write_data(plan, planner).wait()[0].storage_data.relative_path)
    return paths


class ShardReader:
    """The tensors that any number of ranks wrote to `directory`. `templates` has each one on the meta device."""

    def __init__(self, directory: Path) -> None:
        from torch.distributed.checkpoint import HuggingFaceStorageReader

        self.reader = HuggingFaceStorageReader(str(directory))
        metadata: Any = self.reader.read_metadata()
        self.reader.set_up_storage_reader(metadata, is_coordinator=True)
        self.entries: dict[str, Any] = metadata.state_dict_metadata
        self.templates = {
            name: torch.empty(entry.size, dtype=entry.properties.dtype, device="meta")
            for name, entry in self.entries.items()
        }

    @torch.no_grad()
    def read_into(self, chunks: Sequence[Chunk]) -> None:
        """Fill the tensor of each chunk, reading only the bytes that it needs."""
        from torch.distributed.checkpoint import ChunkStorageMetadata, LoadPlan
        from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

        targets, items = {(chunk.name, chunk.offsets): chunk.tensor for chunk in chunks}, []
        for name, offsets, tensor in chunks:
            metadata = ChunkStorageMetadata(torch.Size(offsets), tensor.shape)
            items += create_read_items_for_chunk_list(name, self.entries[name], [metadata])

        def resolve_tensor(item: Any) -> Tensor:
            target = targets[item.dest_index.fqn, tuple(item.dest_index.offset)]
            return target[_get_region(item.dest_offsets, item.lengths)]

        planner: Any = SimpleNamespace(resolve_tensor=resolve_tensor, commit_tensor=lambda *_: None)
        self.reader.read_data(LoadPlan(items), planner).wait()

    def read_whole(self, names: Iterable[str] | None = None) -> dict[str, Tensor]:
        """Complete CPU tensors. None reads all."""
        names = self.templates if names is None else names
        tensors = {name: torch.empty_like(self.templates[name], device="cpu") for name in names}
        self.read_into(list_whole_chunks(tensors))
        return tensors


def _get_region(offsets: Sequence[int], sizes: Sequence[int]) -> tuple[slice, ...]:
    return tuple(slice(offset, offset + size) for offset, size in zip(offsets, sizes, strict=True))


def _group_into_files(chunks: Iterable[Chunk]) -> list[dict[str, Chunk]]:
    """First fit. A file holds at most one chunk of each name."""
    files: list[dict[str, Chunk]] = []
    free_bytes: list[int] = []
    for chunk in chunks:
        fitting = (i for i, file in enumerate(files) if chunk.tensor.nbytes <= free_bytes[i] and chunk.name not in file)
        if (index := next(fitting, len(files))) == len(files):
            files.append({})
            free_bytes.append(MAX_FILE_BYTES)
        files[index][chunk.name] = chunk
        free_bytes[index] -= chunk.tensor.nbytes
    return files


def _create_write_item(chunk: Chunk) -> Any:
    from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
    from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

    offsets, shape = torch.Size(chunk.offsets), chunk.tensor.shape
    data = TensorWriteData(ChunkStorageMetadata(offsets, shape), TensorProperties(chunk.tensor.dtype), shape)
    return WriteItem(MetadataIndex(chunk.name, offsets), WriteItemType.SHARD, tensor_data=data)
