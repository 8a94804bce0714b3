"""Read a run's status and final metrics from its directory, without torch."""

import math
from typing import Any

from rampbert.checkpoint.migrations import read_run_record
from rampbert.metrics.logger import MetricsRecord, read_metrics
from rampbert.utils.run_layout import RunLayout

METRIC_NAMES = ("val_loss", "val_accuracy", "test_loss", "train_loss", "steps", "tokens", "seconds")


def summarize_run(layout: RunLayout) -> dict[str, Any]:
    """`status` (finished, diverged or unfinished) and METRIC_NAMES. Only a finished run has losses."""
    summary: dict[str, Any] = {"status": "unfinished"} | dict.fromkeys(METRIC_NAMES)
    record = read_run_record(layout) if layout.record_path.exists() else {}
    is_finished = record.get("finished") and layout.final_directory.is_dir()
    if not is_finished and not layout.divergence_path.exists():
        return summary

    metrics = read_metrics(layout.path)
    latest = {name: value for entry in metrics for name, value in entry.items()}
    summary |= {"steps": latest.get("step"), "tokens": latest.get("tokens"), "seconds": latest.get("elapsed_s")}
    validation = (
        _find_final_validation(metrics, record["config"]["train"]["early_stop_patience"]) if is_finished else {}
    )
    if not is_finished or (
        validation and validation["val_loss"] is None
    ):  # a loss that is not finite is stored as null
        return summary | {"status": "diverged"}
    summary |= {name: validation.get(name) for name in ("val_loss", "val_accuracy")}
    return summary | {"status": "finished", "test_loss": latest.get("test_loss"), "train_loss": latest.get("loss")}


def describe_incomparable_losses(layouts: dict[str, RunLayout]) -> str | None:
    """A warning if the runs, by label, are not validated on the same tokens with the same weights."""
    settings = {label: _get_validation_settings(read_run_record(layout)) for label, layout in layouts.items()}
    groups: dict[tuple[Any, ...], list[str]] = {}
    for label, values in settings.items():
        groups.setdefault(tuple(values.values()), []).append(label)
    if len(groups) < 2:
        return None
    return (
        f"validation losses are not comparable between these groups, which differ in "
        f"{', '.join(find_differing_keys(list(settings.values())))}: "
        + "; ".join(f"({', '.join(labels)})" for labels in groups.values())
    )


def find_differing_keys(mappings: list[dict[str, Any]]) -> list[str]:
    """The keys whose value is not the same in all of `mappings`. A missing key has the value None."""
    keys = dict.fromkeys(key for mapping in mappings for key in mapping)
    return [key for key in keys if any(mapping.get(key) != mappings[0].get(key) for mapping in mappings)]


def _get_validation_settings(record: dict[str, Any]) -> dict[str, Any]:
    fingerprint, config = record["data"], record["config"]
    return {
        "tokenizer": fingerprint["data.tokenizer"],
        "validation data": fingerprint["data.val_path (or data.sources)"],
        "data.mix": fingerprint["data.mix"],
        "train.seq_len": config["train"]["seq_len"],
        "train.frame_rows": config["train"]["frame_rows"],
        "run.max_val_seqs": config["run"]["max_val_seqs"],
    }


def _find_final_validation(metrics: list[MetricsRecord], early_stop_patience: int | None) -> MetricsRecord:
    """The validation of the model in final/: the best one if the run stopped early, and otherwise the last."""
    validations = [entry for entry in metrics if "val_loss" in entry]
    if not validations:
        return {}
    losses = [math.inf if entry["val_loss"] is None else entry["val_loss"] for entry in validations]
    best_index = losses.index(min(losses))
    has_stopped_early = early_stop_patience and len(losses) - 1 - best_index >= early_stop_patience
    return validations[best_index if has_stopped_early else -1]
