"""The model card of an export. It lists the hyperparameters, and no local paths."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import yaml

from rampbert.config import Config
from rampbert.utils.hub import is_downloaded_model

MODEL_CARD_FILENAME = "README.md"
FRONT_MATTER = "---\nlibrary_name: transformers\npipeline_tag: fill-mask\ntags: [rampbert]\n---\n\n"


def create_model_card(config: Config, schedule: str, custom_components: Sequence[str] = ()) -> str:
    """The Markdown card of a run. `schedule` describes its length in steps and tokens."""
    recipe = {"model": asdict(config.model), "train": asdict(config.train), "run": {"precision": config.run.precision}}
    if config.model.init_from and not is_downloaded_model(config.model.init_from):
        recipe["model"]["init_from"] = "a local model"
    indented = "".join(f"    {line}\n" for line in yaml.safe_dump(recipe, sort_keys=False).splitlines())
    note = f"The user's own code replaced the {', '.join(custom_components)} of these settings.\n\n"
    return (
        f"{FRONT_MATTER}# A {config.model.arch} encoder\n\n"
        f"A masked language model trained with rampbert, on a schedule of {schedule}.\n\n"
        f"## Recipe\n\n{note if custom_components else ''}{indented}"
    )


def read_model_card(directory: Path) -> str:
    """The existing card of a model that is re-exported, or a default one."""
    if (directory / MODEL_CARD_FILENAME).is_file():
        return (directory / MODEL_CARD_FILENAME).read_text(encoding="utf-8", errors="replace")
    return f"{FRONT_MATTER}# An encoder\n\nConverted with rampbert, and not trained further.\n"
