"""`rampbert compare`: tabulate runs by the config keys in which they differ."""

import os
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from rampbert.checkpoint.migrations import read_run_record
from rampbert.config import load_config
from rampbert.studies.run_summary import describe_incomparable_losses, find_differing_keys, summarize_run
from rampbert.utils.display import Report, Table
from rampbert.utils.errors import UserError
from rampbert.utils.run_layout import RunLayout

IGNORED_KEYS = ("run.dir", "train.total_microbatches")
SHOWN_METRICS = ("status", "val_loss", "val_accuracy", "steps", "tokens", "seconds")


def compare(runs: Iterable[Any]) -> Report:
    """A row for each of `runs` (a Run or its directory), with the keys that differ and the final metrics."""
    directories = [Path(getattr(run, "dir", run)) for run in ([runs] if isinstance(runs, str | os.PathLike) else runs)]
    layouts = {str(directory): RunLayout(directory.expanduser()) for directory in directories}
    configs = {label: _read_flat_config(layout) for label, layout in layouts.items()}
    summaries = {label: summarize_run(layout) for label, layout in layouts.items()}
    keys = [key for key in find_differing_keys(list(configs.values())) if key not in IGNORED_KEYS]
    rows = Table(
        {"run": label}
        | {key: config.get(key) for key in keys}
        | {name: summaries[label][name] for name in SHOWN_METRICS}
        for label, config in configs.items()
    )
    scored_layouts = {label: layout for label, layout in layouts.items() if summaries[label]["val_loss"] is not None}
    warning = describe_incomparable_losses(scored_layouts)
    return Report({"warning": warning} if warning else {}, runs=rows)


def _read_flat_config(layout: RunLayout) -> dict[str, Any]:
    if not layout.record_path.is_file():
        raise UserError(f"{layout.path} is not a run directory: it has no {layout.record_path.name}")
    # Loading gives an older run the defaults of the keys that were added since.
    return _flatten_tree(asdict(load_config(None, read_run_record(layout)["config"])))


def _flatten_tree(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Dotted keys at every depth, so that mixtures differ by keys such as data.mix.NAME.weight."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        flat |= _flatten_tree(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat
