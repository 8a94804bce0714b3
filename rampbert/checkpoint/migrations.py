"""Read run.json and a checkpoint's state.json, of any released format version, in the current format."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from rampbert.model.checksums import STATE_FILENAME, CorruptCheckpointError
from rampbert.utils.errors import UserError
from rampbert.utils.filesystem import read_json
from rampbert.utils.run_layout import RunLayout

FORMAT_VERSION = 2
VERSION_1_TENSOR_NAMES = {
    "guards/loss_scale": "loss_scaler/scale",
    "guards/finite_streak": "loss_scaler/consecutive_finite_steps",
    "guards/skipped_steps": "divergence_detector/skipped_steps",
    "guards/good_steps": "divergence_detector/stable_steps",
    "guards/bad_streak": "divergence_detector/consecutive_divergent_steps",
    "guards/mean_loss": "divergence_detector/mean_loss",
    "guards/best_loss": "divergence_detector/best_loss",
    "noise/means": "noise_scale/means",
}


def read_checkpoint_metadata(checkpoint: Path) -> dict[str, Any]:
    """The content of state.json."""
    try:
        metadata = read_json(checkpoint / STATE_FILENAME)
    except UserError as error:
        raise CorruptCheckpointError(f"{checkpoint} is corrupt, or is not a checkpoint ({error})") from None
    if metadata.get("format_version") == 1:
        progress = metadata.pop("progress")
        metadata["components"] = {
            "schedule": {
                "step": progress["step"],
                "sequences": progress["sequences"],
                "budget_fraction": progress["done"],
            },
            "logger": {"file_size": progress["metrics_bytes"]},
            "train_state": {
                "elapsed_seconds": progress["elapsed_s"],
                "best_step": progress["best_step"],
                "best_val_loss": progress["best_val_loss"],
                "validations_since_best": progress["stale_validations"],
            },
        }
    return _migrate_shared_keys(metadata, checkpoint)


def read_run_record(layout: RunLayout) -> dict[str, Any]:
    """The content of run.json."""
    record = read_json(layout.record_path)
    if record.get("format_version") == 1:  # it lacks these keys, so they are inferred from the files
        checkpoints, metrics_path = list(layout.list_checkpoints().values()), layout.metrics_path
        was_validated = metrics_path.exists() and b'"val_loss"' in metrics_path.read_bytes()  # which always saves
        is_complete = True
        if checkpoints and not record["config"]["train"]["early_stop_patience"]:
            with suppress(UserError):
                is_complete = (
                    read_checkpoint_metadata(checkpoints[-1])["components"]["schedule"]["budget_fraction"] >= 1
                )
        record |= {
            "has_checkpoint": was_validated or any(layout.checkpoints_directory.glob("*step-*[0-9]")),
            "finished": is_complete and layout.final_directory.is_dir(),
            "gpu": None,
            "resumes": [],
        }
    return _migrate_shared_keys(record, layout.path)


def _migrate_shared_keys(metadata: dict[str, Any], directory: Path) -> dict[str, Any]:
    if (version := metadata.get("format_version")) not in (1, FORMAT_VERSION):
        raise UserError(f"{directory} has format version {version}, and this rampbert reads up to {FORMAT_VERSION}")
    return (
        {"preparation_version": 1, "working_directory": ".", "shards": {}}
        | metadata
        | {"format_version": FORMAT_VERSION}
    )
