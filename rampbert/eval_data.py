"""The data of `rampbert eval`: a run's own held-out split, or given data without the run's training documents."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from rampbert.checkpoint.run_directory import find_run_metadata
from rampbert.config import Config, DataConfig
from rampbert.data.corpus import Corpus, list_shards
from rampbert.data.dataloader import EvalDataset
from rampbert.data.datasets import check_tokenizer
from rampbert.data.overlap import remove_training_documents
from rampbert.data.preprocessing.discovery import is_text_source
from rampbert.data.preprocessing.prepare import prepare_directory
from rampbert.data.preprocessing.sources import PREPARATION_VERSION
from rampbert.data.shards import find_shards, get_prepared_directories, read_manifest
from rampbert.data.tokenizer import SpecialIds, load_tokenizer
from rampbert.training.startup.branching import open_run_corpus
from rampbert.training.validation import EvalDatasets, open_eval_datasets
from rampbert.utils.errors import UserError
from rampbert.utils.logging import log_info
from rampbert.utils.paths import Paths, to_path_strings, to_paths


@contextmanager
def open_eval_data(
    model_directory: Path, config: Config, data: Paths | None, split: str, text_column: str | None
) -> Iterator[tuple[EvalDatasets, dict[str, int]]]:
    """Yield the datasets, and counts for the report. `config` is that of the model's run, if it has one."""
    metadata, corpus = find_run_metadata(model_directory), None
    try:
        corpus = open_run_corpus(model_directory, metadata) if metadata else None
    except UserError as error:
        if not data:
            raise UserError(f"cannot open the run's own data, so give --data: {error}") from None
        log_info(f"cannot open the run's own data, so documents that it trained on are not excluded: {error}")
    if (
        metadata
        and corpus
        and _resolve_paths(data or []) == _resolve_paths(config.data.sources, metadata["working_directory"])
    ):
        data = None  # the run's own text, with its own split

    if data:
        # Text must be divided into documents as the training data was, or none of them would match.
        directories = get_prepared_directories(list_shards(corpus.mix, "train")) if corpus else []
        unit = read_manifest(directories[0])["document_unit"] if directories else config.data.documents
        text_config = DataConfig(documents=unit, text_column=text_column or config.data.text_column)
        with tempfile.TemporaryDirectory() as scratch:
            yield _open_given_data(data, text_config, corpus, config, split, model_directory, Path(scratch))
    elif corpus and (datasets := open_eval_datasets(corpus, config, split)):
        yield datasets, {}
    else:
        raise UserError(f"{model_directory} has no {split} data of its own; give --data")


def _resolve_paths(paths: Paths, working_directory: str = ".") -> set[Path]:
    return {Path(working_directory, path).resolve() for path in to_paths(paths)}


def _open_given_data(
    data: Paths,
    text_config: DataConfig,
    corpus: Corpus | None,
    config: Config,
    split: str,
    model_directory: Path,
    scratch: Path,
) -> tuple[EvalDatasets, dict[str, int]]:
    tokenizer, paths, report = load_tokenizer(model_directory), to_path_strings(data), {}
    if any(map(is_text_source, paths)):
        text_config = replace(text_config, sources=paths, tokenizer=str(model_directory), split=[1, 0, 0])
        prepare_directory(text_config, scratch / "text", corpus.preparation_version if corpus else PREPARATION_VERSION)
        paths = [str(scratch / "text/train")]
    shards = find_shards(paths, split)
    check_tokenizer(shards, tokenizer, str(model_directory))
    is_own_split = corpus and {shard.file_id for shard in shards} <= {s.file_id for s in list_shards(corpus.mix, split)}
    if corpus and split != "train" and not is_own_split:
        separator_id = SpecialIds.from_tokenizer(tokenizer).sep
        unseen_ids, removed_count = remove_training_documents(shards, list_shards(corpus.mix, "train"), separator_id)
        if removed_count and len(unseen_ids) < config.train.seq_len:
            raise UserError(
                f"the run trained on {removed_count:,} documents of {', '.join(to_path_strings(data))}, and less "
                "than one sequence is left; --part train scores them all"
            )
        if removed_count:
            paths, report = [str(scratch / "unseen.npy")], {"excluded_training_documents": removed_count}
            np.save(paths[0], unseen_ids)
    return {"": (1.0, EvalDataset(paths, tokenizer, config.train, split, config.run.max_val_seqs))}, report
