"""Training and evaluation batches. A training example is a pure function of the seed and its position in the run."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from tokenizers import Tokenizer
from torch.utils.data import DataLoader, Dataset

from rampbert.config import TrainConfig
from rampbert.data.datasets import BERTDataset, EmptyDatasetError, InMemoryBERTDataset, IntArray
from rampbert.data.masking import IGNORE_INDEX, Batch, Masker
from rampbert.data.mixing import TrainData, count_samples_per_dataset, describe_mixture, to_mixture
from rampbert.data.rng import RngStream, fold_in, permute
from rampbert.utils.errors import UserError
from rampbert.utils.paths import Paths

EVAL_MASK_PROB = 0.15
PREFETCH_TOKENS = 1 << 15  # enough to amortize numpy's per-call overhead


@dataclass
class ExampleStream:
    """Random access to the infinite stream of a run's examples. Each dataset is reshuffled at each of its epochs."""

    datasets: list[BERTDataset]
    weights: list[float]
    masker: Masker
    seed: int
    total_sequences: int  # the mask probability is scheduled by position / total_sequences,
    shared_budget_fraction: torch.Tensor | None  # or, under a time budget, by this scalar in shared memory

    def get_batch(self, example_indices: IntArray) -> Batch:
        """Read and mask the examples at `example_indices` [batch] of the stream."""
        sequences = np.empty((len(example_indices), self.datasets[0].seq_len), np.int64)
        counts_before, counts_after = (count_samples_per_dataset(example_indices + i, self.weights) for i in (0, 1))
        for dataset_index, dataset in enumerate(self.datasets):
            is_selected = counts_after[dataset_index] > counts_before[dataset_index]
            epochs, epoch_offsets = np.divmod(counts_before[dataset_index][is_selected], len(dataset))
            indices = permute(epoch_offsets, len(dataset), fold_in(self.seed, RngStream.ORDER, dataset_index, epochs))
            sequences[is_selected] = _read_sequences(dataset, indices)
        shared = self.shared_budget_fraction
        budget_fraction = np.minimum(example_indices / self.total_sequences, 1) if shared is None else shared.item()
        return self.masker(sequences, fold_in(self.seed, RngStream.MASK, example_indices), budget_fraction)


def _read_sequences(dataset: BERTDataset, indices: IntArray) -> IntArray:
    """Use one batched read, unless a subclass overrides `__getitem__`."""
    if type(dataset).__getitem__ is BERTDataset.__getitem__ or not len(indices):
        return dataset.read_sequences(indices)
    return np.stack([np.asarray(dataset[index]) for index in indices.tolist()])


@dataclass(eq=False)
class MicroBatchDataset(Dataset[Batch]):
    """Item i is one rank's local batch of the global micro-batch that begins at position `starts[i]`."""

    stream: ExampleStream
    starts: range  # its step is the global micro-batch size
    rank_indices: IntArray  # of this rank's sequences within a micro-batch
    prefetch_count: int  # micro-batches built per call of the stream
    _prefetched: dict[int, Batch] = field(default_factory=dict)  # by start position

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: int) -> Batch:
        if self.starts[index] not in self._prefetched:
            starts = self.starts[index:][: self.prefetch_count]
            batch = self.stream.get_batch((np.array(starts)[:, None] + self.rank_indices).ravel())
            is_padding = np.tile(self.rank_indices >= self.starts.step, len(starts))
            batch["labels"][torch.from_numpy(is_padding)] = IGNORE_INDEX
            chunks = {name: tensor.chunk(len(starts)) for name, tensor in batch.items()}
            self._prefetched = {start: {name: chunks[name][i] for name in chunks} for i, start in enumerate(starts)}
        return self._prefetched.pop(self.starts[index])


def get_dataloader(
    data_file: TrainData,
    tokenizer: Tokenizer,
    train_config: TrainConfig,
    max_seqs: int | None = 0,
    *,
    start: int = 0,
    seed: int | None = None,
    rank: int = 0,
    world_size: int = 1,
    pin_memory: bool = False,
    shared_budget_fraction: torch.Tensor | None = None,
    dataset_class: type[BERTDataset] | None = None,
    worker_init_fn: Callable[[int], None] | None = None,
) -> DataLoader[Batch]:
    """Return a loader of masked micro-batches. One iteration over it covers the whole run, all epochs included.

    Args:
        data_file: a prepared directory; shard files, directories or globs; or a mapping like `data.mix`.
        tokenizer: the tokenizer that produced the shards.
        train_config: the sequence length, micro-batch size, masking, budget and worker count.
        max_seqs: use only this many sequences of each dataset. 0 or None: no limit but `max_train_seqs`.
        start: the number of sequences already consumed by all ranks, for resuming.
        seed: the seed of the order and the masks. None: `train_config.seed`.
        rank, world_size: this data-parallel rank, and the number of ranks that divide each micro-batch.
        shared_budget_fraction: a scalar in shared memory, the spent fraction of a time budget. If given, it
            schedules the mask probability in place of the example's position.
        dataset_class: the class of the datasets. None: the one that `train_config.in_memory` selects.
        pin_memory, worker_init_fn: passed to DataLoader.

    Each batch is a dict of tensors, with batch = ceil(micro_batch_size / world_size):
        input_ids: int64 [batch, seq_len], after masking.
        positions: int64 [batch, max_predictions], the indices of the tokens to predict.
        labels: int64 [batch, max_predictions], their original ids. IGNORE_INDEX (-100) marks unused entries, and the
            padding sequences that give all ranks the same batch size.
        document_ids: int32 [batch, seq_len], only with `train_config.document_attention`.
    """
    config, mix, batch_size = train_config, to_mixture(data_file), train_config.micro_batch_size
    sequence_limit = min(filter(None, [max_seqs, config.max_train_seqs]), default=0)
    dataset_class = dataset_class or (InMemoryBERTDataset if config.in_memory else BERTDataset)
    datasets = [
        dataset_class(entry.train_path, tokenizer, config.seq_len, sequence_limit, frame_rows=config.frame_rows)
        for entry in mix.values()
    ]
    scheduled_count = int(config.total_microbatches or 0) * batch_size
    stop = scheduled_count if scheduled_count and not max_seqs else config.get_sequence_budget(sum(map(len, datasets)))
    if stop < batch_size:
        raise UserError(f"{describe_mixture(mix)} gives {stop} sequences, fewer than one micro-batch of {batch_size}")

    weights, masker = [entry.weight for entry in mix.values()], Masker(tokenizer, config)
    seed = config.seed if seed is None else seed
    stream = ExampleStream(datasets, weights, masker, seed, scheduled_count or stop, shared_budget_fraction)
    rank_indices = _get_rank_indices(batch_size, rank, world_size)
    prefetch_count = 1 if config.train_workers else max(1, PREFETCH_TOKENS // (len(rank_indices) * config.seq_len))
    return DataLoader(
        MicroBatchDataset(stream, range(start, stop - batch_size + 1, batch_size), rank_indices, prefetch_count),
        batch_size=None,
        num_workers=config.train_workers,
        # Python's default start method would rerun the user's script in each worker, and copy in-memory data to each.
        multiprocessing_context="fork" if config.train_workers else None,
        pin_memory=pin_memory,
        worker_init_fn=worker_init_fn,
        generator=torch.Generator(),  # otherwise starting the loader would advance the global RNG, which dropout uses
    )


class EvalDataset:
    """A fixed random sample of a split's sequences, with fixed masks. Neither depends on the seed or the objective."""

    def __init__(self, paths: Paths, tokenizer: Tokenizer, config: TrainConfig, split: str, max_seqs: int) -> None:
        self.dataset = BERTDataset(paths, tokenizer, config.seq_len, part=split, frame_rows=config.frame_rows)
        eval_config = replace(config, mask_prob=EVAL_MASK_PROB, final_mask_prob=None, masking="token")
        self.masker = Masker(tokenizer, eval_config)
        self.sequence_count = min(len(self.dataset), max_seqs or len(self.dataset))
        if not any((batch["labels"] >= 0).any() for batch in self.iterate_batches(64)):
            raise EmptyDatasetError(
                f"{self.dataset.name}: the {self.sequence_count:,} {split} sequence(s) have no token to predict, "
                "so their loss is undefined; they contain only unknown and special tokens, or too little text"
            )

    def iterate_batches(self, batch_size: int, rank: int = 0, world_size: int = 1) -> Iterator[Batch]:
        """Yield this rank's batches. FSDP needs equally many on all ranks, so they are padded with ignored labels."""
        for start in range(0, self.sequence_count, world_size * batch_size):
            global_batch_size = min(world_size * batch_size, self.sequence_count - start)
            example_indices = start + _get_rank_indices(global_batch_size, rank, world_size)
            indices = permute(example_indices % self.sequence_count, len(self.dataset), RngStream.VALIDATION)
            batch = self.masker(self.dataset.read_sequences(indices), fold_in(0, RngStream.VALIDATION, indices))
            batch["labels"][torch.from_numpy(example_indices >= self.sequence_count)] = IGNORE_INDEX
            yield batch


def _get_rank_indices(global_batch_size: int, rank: int, world_size: int) -> IntArray:
    """Return a rank's indices in a global batch. All ranks get equally many, so the last may be out of range."""
    local_batch_size = -(-global_batch_size // world_size)
    return rank * local_batch_size + np.arange(local_batch_size)
