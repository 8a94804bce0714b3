"""Build a run's model, and give it its stored or initial weights."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from rampbert.checkpoint.manager import create_shared_temporary_directory
from rampbert.checkpoint.sharded import restore_weight_shards
from rampbert.checkpoint.state import restore_weights
from rampbert.distributed.meta_device import build_on_meta
from rampbert.model.cooccurrence_init import init_from_cooccurrence
from rampbert.model.encoder import BERT
from rampbert.model.hf_export import Exporter
from rampbert.model.loading import (
    WEIGHT_SHARDS_NAME,
    ModelClass,
    has_mlm_head,
    resolve_model_directory,
    update_model_source,
)
from rampbert.optim.head_warmup import warm_up_head
from rampbert.training.startup.resolution import check_weights_fit_in_memory
from rampbert.training.startup.run_setup import RunSetup
from rampbert.utils.errors import UserError
from rampbert.utils.malloc import release_freed_memory
from rampbert.utils.shard_files import list_whole_chunks, write_chunks


@dataclass
class ModelBuilder:
    """`build` returns the model. In a sharded layout it has no weights until `load_shards`, after it is sharded.

    `given_model` is an instance of the user's, whose weights are the initial ones.
    """

    setup: RunSetup
    model_class: ModelClass
    given_model: BERT | None
    initial_weights: dict[str, Tensor] = field(default_factory=dict, init=False)  # on rank 0, until `load_shards`

    def build(self, model_card: str) -> tuple[BERT, Exporter]:
        """The model and its exporter, which must see it unparallelized."""
        setup, config, distributed = self.setup, self.setup.config, self.setup.distributed
        check_weights_fit_in_memory(setup.model_config)
        torch.manual_seed(config.train.seed)
        model = self.given_model or self._construct()
        if model.config.vocab_size < setup.model_config.vocab_size:
            raise UserError(f"the model has {model.config.vocab_size} embeddings, too few for the tokenizer")
        init_from = config.model.init_from
        source_directory = setup.checkpoint or (resolve_model_directory(init_from) if init_from else None)
        update_model_source(model, source_directory, config.train.seq_len)
        exporter = Exporter(model, setup.corpus.tokenizer, model_card)

        def compute_initial_weights() -> None:
            with _use_all_local_threads():
                self._initialize(model, exporter)
            self.initial_weights = model.cpu().state_dict()

        if not distributed.layout.is_sharded:
            self._initialize(model, exporter)
        elif not setup.checkpoint:
            distributed.run_on_rank_zero(compute_initial_weights, prepares_data=True)
        return model, exporter

    def load_shards(self, model: BERT) -> None:
        """Read this rank's part of the checkpoint, or of the initial weights, which rank 0 first writes to the disk."""
        if self.setup.checkpoint:
            return restore_weight_shards(model, self.setup.checkpoint)

        def write_initial_weights() -> None:
            write_chunks(list_whole_chunks(self.initial_weights), directory / WEIGHT_SHARDS_NAME, rank=0)
            self.initial_weights.clear()
            release_freed_memory()

        distributed = self.setup.distributed
        with create_shared_temporary_directory(self.setup.directory.path, distributed) as directory:
            distributed.run_on_rank_zero(write_initial_weights)
            distributed.run_on_all_ranks(lambda: restore_weight_shards(model, directory))

    def _construct(self) -> BERT:
        """Rank 0 computes a new run's weights on its host, so that they are those of a single process."""
        construct, distributed = partial(self.model_class, self.setup.model_config), self.setup.distributed
        needs_weights = not distributed.layout.is_sharded or (distributed.rank == 0 and not self.setup.checkpoint)
        return (None if needs_weights else build_on_meta(construct)) or construct()

    def _initialize(self, model: BERT, exporter: Exporter) -> None:
        train, corpus = self.setup.config.train, self.setup.corpus
        if self.setup.checkpoint:
            restore_weights(model, self.setup.checkpoint)
        elif init_from := self.setup.config.model.init_from:
            directory = resolve_model_directory(init_from)
            restore_weights(model, directory, allow_missing=not exporter.is_hf_compatible)
            if not has_mlm_head(directory):
                warm_up_head(model.to(self.setup.runtime.device), corpus.mix, corpus.tokenizer, train)
        elif train.head_start and not self.given_model:
            init_from_cooccurrence(model, corpus.mix, corpus.tokenizer, train)


@contextmanager
def _use_all_local_threads() -> Iterator[None]:
    """torchrun gives each rank one thread, and the node's other ranks are waiting."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(thread_count * int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    try:
        yield
    finally:
        torch.set_num_threads(thread_count)
