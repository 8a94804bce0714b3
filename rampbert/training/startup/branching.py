"""What a run takes from its parent, through `run.branch_from` or `model.init_from`."""

from contextlib import chdir, suppress
from dataclasses import asdict, replace
from itertools import product
from operator import attrgetter
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from rampbert.checkpoint.migrations import read_checkpoint_metadata
from rampbert.checkpoint.run_directory import find_run_metadata
from rampbert.config import Config, DataConfig, ModelConfig, load_config
from rampbert.config.schema import CONTEXT_KEYS
from rampbert.data.corpus import (
    Corpus,
    PinnedPreprocessing,
    compute_data_fingerprint,
    get_absolute_paths,
    list_shards,
    open_corpus,
)
from rampbert.data.mixing import describe_mixture
from rampbert.data.overlap import remove_training_documents
from rampbert.data.preprocessing.sources import VERSION_2_WITH_VERSION_1_SPLIT
from rampbert.data.tokenizer import SpecialIds, compute_tokenizer_fingerprint
from rampbert.model.encoder import BERTConfig
from rampbert.optim.lr_scheduler import compute_learning_rate
from rampbert.utils.errors import UserError
from rampbert.utils.logging import log_info
from rampbert.utils.paths import get_search_root, to_paths
from rampbert.utils.run_layout import RunLayout

MAX_SEEN_FRACTION = 0.1  # of the validation tokens; unrelated corpora share some short documents


def find_branch_checkpoint(branch_from: str) -> Path:
    """The named checkpoint, or the named run's newest."""
    path = Path(branch_from).expanduser()
    checkpoint = [path, *RunLayout(path).list_checkpoints().values()][-1]
    read_checkpoint_metadata(checkpoint)  # rejects any other path before the data is prepared
    return checkpoint


def inherit_architecture(config: ModelConfig, weights: BERTConfig) -> BERTConfig:
    """The architecture of `model.init_from`, with the changes that the user has set and that its weights allow."""
    given = {name: getattr(config, name) for name in config.given_keys - {"init_from", "dropout"}}
    changeable_names = {"init_std", *(CONTEXT_KEYS if weights.spec.use_rope else ())}
    if weights.spec.use_rope and not weights.local_window:  # no local layers yet, so a window needs their pattern
        given, changeable_names = given | {"layer_pattern": config.layer_pattern}, changeable_names | {"layer_pattern"}

    def describe(name: str, value: Any) -> Any:
        if name == "layer_pattern":
            return (value * weights.n_layers)[: weights.n_layers]
        return value or weights.ffn_size if name == "ffn_hidden_size" else value

    if conflicts := [
        f"model.{name}={value} (it has {'learned positions' if name in CONTEXT_KEYS else getattr(weights, name)})"
        for name, value in sorted(given.items())
        if name not in changeable_names and describe(name, value) != describe(name, getattr(weights, name))
    ]:
        raise UserError(f"the weights of {config.init_from} conflict with {', '.join(conflicts)}; remove those keys")
    changes = {name: value for name, value in given.items() if name in changeable_names}
    return replace(weights, dropout=config.dropout, **changes)


def inherit_data(data: DataConfig, parent: Path) -> tuple[DataConfig, PinnedPreprocessing]:
    """Keep the parent's tokenizer. On its sources also keep its split, or its training text would be held out."""
    if metadata := find_run_metadata(parent):
        parent_data, version = load_config(None, metadata["config"]).data, metadata["preparation_version"]
        roots = _resolve_source_roots(data.sources)
        parent_roots = _resolve_source_roots(parent_data.sources, metadata["working_directory"])
        # Format 1 recorded no working directory, so its relative paths are also matched by their last components.
        paths = [Path(name).absolute() for name in data.sources]
        is_same_text = len(paths) == len(parent_roots) and all(
            path.resolve() == Path(metadata["working_directory"], name).resolve()
            or (version == 1 and path.parts[-len(Path(name).parts) :] == Path(name).parts)
            for path, name in zip(paths, parent_data.sources, strict=True)
        )
        if paths and is_same_text:
            return data.with_defaults_from(parent_data), PinnedPreprocessing(parent, version)
        if any(a.is_relative_to(b) or b.is_relative_to(a) for a, b in product(roots, parent_roots)):
            version = VERSION_2_WITH_VERSION_1_SPLIT if version == 1 else version
            return replace(data, split=data.split or parent_data.split), PinnedPreprocessing(parent, version)
    return data, PinnedPreprocessing(parent)


def open_run_corpus(model_directory: Path, metadata: dict[str, Any]) -> Corpus:
    """The data of the run that wrote this model: from its recorded shards, or else prepared again from its config."""
    pinned = PinnedPreprocessing(model_directory.absolute(), metadata["preparation_version"])

    def open_unchanged(data: DataConfig) -> Corpus:
        corpus = open_corpus(replace(data, tokenizer=data.tokenizer and str(pinned.model_directory)), pinned)
        if changed := [
            key for key, value in compute_data_fingerprint(corpus).items() if value != metadata["data"][key]
        ]:
            raise UserError(f"the content of {changed[0]} has changed since the run")
        return replace(corpus, mix=DataConfig(mix=get_absolute_paths(corpus.mix)).mix)  # type: ignore[arg-type]

    with suppress(UserError):
        return open_unchanged(DataConfig(mix=metadata["shards"]))
    with chdir(metadata["working_directory"] if Path(metadata["working_directory"]).is_dir() else "."):
        return open_unchanged(load_config(None, metadata["config"]).data)


def check_validation_is_unseen(corpus: Corpus, parent: Path) -> None:
    """Reject validation data that the parent trained on, as after a copy of its text is split in another way."""
    metadata, shards = find_run_metadata(parent), list_shards(corpus.mix, "val")
    if not (metadata and shards) or metadata["data"] == compute_data_fingerprint(corpus):
        return
    try:
        parent_corpus = open_run_corpus(parent, metadata)
    except UserError as error:
        return log_info(f"cannot check whether {parent} trained on this run's validation data: {error}")
    separator_id = SpecialIds.from_tokenizer(corpus.tokenizer).sep
    unseen_ids, _ = remove_training_documents(shards, list_shards(parent_corpus.mix, "train"), separator_id)
    if (seen_fraction := 1 - len(unseen_ids) / sum(shard.token_count for shard in shards)) > MAX_SEEN_FRACTION:
        raise UserError(
            f"{parent} trained on {seen_fraction:.0%} of this run's validation data. Name its text by the same paths "
            "in data.sources, which keeps its split; or set data.val_path, for example to "
            + describe_mixture(parent_corpus.mix)
        )


def check_branch(config: Config, tokenizer: Tokenizer, checkpoint: Path, given_model_keys: frozenset[str]) -> None:
    """Reject a change that the checkpoint's tokenizer, weights or optimizer state cannot follow.

    The context may change, but only by a key that the user has set: not by a default that differs from the parent's.
    """
    metadata = read_checkpoint_metadata(checkpoint)
    parent = load_config(None, metadata["config"])
    if metadata["data"]["data.tokenizer"] != compute_tokenizer_fingerprint(tokenizer):
        raise UserError(f"a branch keeps its data.tokenizer; set it to {checkpoint}")
    changeable_names = {"dropout", "init_from", *given_model_keys.intersection(CONTEXT_KEYS)}
    changeable_names |= set() if parent.model.local_window else {"layer_pattern"}  # it had no effect
    keys = [f"model.{name}" for name in asdict(parent.model) if name not in changeable_names]
    keys += ["train.eight_bit"]
    if {parent.train.optimizer, config.train.optimizer} != {"Adam", "AdamW"}:  # these two have the same state
        keys += ["train.optimizer"]
    if config.data.sources and parent.data.sources and not config.data.tokenizer:
        keys += [f"data.{n}" for n in ("vocab_size", "tokenizer_type", "cased") if getattr(config.data, n) is not None]
    for key in keys:
        if (parent_value := attrgetter(key)(parent)) != attrgetter(key)(config):
            raise UserError(
                f"a branch keeps its parent's tokenizer, weights and optimizer state, so {key} cannot change from "
                f"{parent_value}"
            )


def count_parent_sequences(checkpoint: Path, seq_len: int) -> int:
    """The parent's token count, in sequences of the branch's own length."""
    metadata = read_checkpoint_metadata(checkpoint)
    token_count = metadata["components"]["schedule"]["sequences"] * metadata["config"]["train"]["seq_len"]
    return -(-token_count // seq_len)


def find_decayed_lr_fraction(checkpoint: Path) -> float | None:
    """The checkpoint's learning rate as a fraction of its run's `max_lr`; None unless it has begun to decay."""
    metadata = read_checkpoint_metadata(checkpoint)
    train, fraction = load_config(None, metadata["config"]).train, metadata["components"]["schedule"]["budget_fraction"]
    if fraction <= train.pct_start + train.pct_hold or not (total := train.total_microbatches):
        return None
    return float(compute_learning_rate(train, round(fraction * total) - 1, total)) / train.max_lr


def _resolve_source_roots(sources: list[str], working_directory: str = ".") -> list[Path]:
    """The file or directory that holds each source."""
    return [get_search_root(Path(working_directory, path)).resolve() for path in to_paths(sources)]
