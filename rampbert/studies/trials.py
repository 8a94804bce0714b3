"""Expand a study into trials, each with a run directory that is named after everything that determines its result."""

import re
from dataclasses import dataclass
from pathlib import Path

import torch

from rampbert.config import Config, load_config
from rampbert.data.corpus import compute_data_fingerprint
from rampbert.data.tokenizer import SpecialIds
from rampbert.model.checksums import compute_checksum
from rampbert.model.encoder import BERT, BERTConfig
from rampbert.model.equivalence import find_difference_from_transformers
from rampbert.model.hf_export import WEIGHTS_FILENAME
from rampbert.model.loading import WEIGHT_SHARDS_NAME, resolve_model_directory
from rampbert.studies.study_file import Grid, Study, prefix_errors
from rampbert.training.runtime import resolve_runtime
from rampbert.training.startup.branching import find_branch_checkpoint
from rampbert.training.startup.resolution import check_weights_fit_in_memory, resolve_config
from rampbert.training.validation import open_eval_datasets
from rampbert.utils.errors import UserError
from rampbert.utils.filesystem import compute_json_hash
from rampbert.utils.run_layout import RunLayout

MAX_SLUG_LENGTH = 40  # of up to 4 bytes each, and a file name has at most 255 bytes


@dataclass(eq=False)
class Trial:
    """One run of a study: a variant at one learning rate multiplier and one seed."""

    variant: str
    lr_multiplier: float
    config: Config
    data_fingerprint: dict[str, str]

    @property
    def layout(self) -> RunLayout:
        return RunLayout(Path(str(self.config.run.dir)))


def create_trials(study: Study, runs_directory: Path) -> list[Trial]:
    """Every trial, by variant, multiplier and seed. Prepares the data, so that the workers find it in the cache."""
    trials = []
    for name, config in study.variants.items():
        with prefix_errors(f"variant {name}"):
            trials += _create_variant_trials(name, config, study.grid, runs_directory)
    return trials


def interleave_variants(trials: list[Trial]) -> list[Trial]:
    """Alternate between the variants, so that a change in host load does not bias a timed comparison."""
    by_variant: dict[str, list[Trial]] = {}
    for trial in trials:
        by_variant.setdefault(trial.variant, []).append(trial)
    return [trial for group in zip(*by_variant.values(), strict=True) for trial in group]


def _create_variant_trials(name: str, config: Config, grid: Grid, runs_directory: Path) -> list[Trial]:
    resolved, model_config, corpus, _ = resolve_config(config, resolve_runtime(config.run, config.train.max_minutes))
    if not open_eval_datasets(corpus, resolved, "val"):
        raise UserError("a study compares validation losses, and there is no validation data; set data.val_path")
    check_weights_fit_in_memory(model_config)
    _cache_reference_logits(model_config, SpecialIds.from_tokenizer(corpus.tokenizer))
    fingerprint, initial_checksums = compute_data_fingerprint(corpus), _compute_initial_checksums(config)
    slug = re.sub(r"\W+", "-", name)[:MAX_SLUG_LENGTH].strip("-") or "variant"

    trials = []
    for multiplier in grid.rates:
        for seed in grid.seeds or [config.train.seed]:
            changes = {"train.max_lr": resolved.train.max_lr * multiplier, "train.seed": seed}
            # A resume compares the unresolved config, and the resolved one also covers what each `auto` became.
            configs = [str(load_config(base, changes)) for base in (config, resolved)]
            digest = compute_json_hash([name, multiplier, configs, fingerprint, initial_checksums])
            directory = runs_directory / f"{slug}-x{multiplier:g}-seed{seed}-{digest}"
            trials.append(Trial(name, multiplier, load_config(config, changes | {"run.dir": directory}), fingerprint))
    return trials


def _cache_reference_logits(model_config: BERTConfig, special_ids: SpecialIds) -> None:
    """Otherwise only the first run of each architecture would spend seconds of its time on importing transformers."""
    with torch.device("meta"):  # the reference depends on the shapes of the weights, and not on their values
        model = BERT(model_config)
    find_difference_from_transformers(model, special_ids)


def _compute_initial_checksums(config: Config) -> list[int]:
    """Checksums of the weights that a run starts from, which can change while their path stays the same."""
    directories = [find_branch_checkpoint(config.run.branch_from)] if config.run.branch_from else []
    directories += [resolve_model_directory(config.model.init_from)] if config.model.init_from else []
    shard_paths = (sorted(directory.glob(f"{WEIGHT_SHARDS_NAME}/*")) for directory in directories)
    return [
        compute_checksum(path)
        for directory, paths in zip(directories, shard_paths, strict=True)
        for path in paths or [directory / WEIGHTS_FILENAME]
    ]
