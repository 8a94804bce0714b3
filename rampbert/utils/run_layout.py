"""The names of the files in a run directory. No other module spells them out."""

import re
from pathlib import Path

RUN_OUTPUT_NAME = re.compile(
    r"run\.json|config\.yaml|metrics.*\.jsonl|checkpoints|final.*|wandb|profile|train\.log|diverged\.txt"
)


class RunLayout:
    """The paths inside the run directory `path`, which need not exist."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.record_path = path / "run.json"
        self.config_path = path / "config.yaml"
        self.metrics_path = path / "metrics.jsonl"
        self.lock_path = path / ".lock"
        self.final_directory = path / "final"
        self.checkpoints_directory = path / "checkpoints"
        self.profile_directory = path / "profile"
        self.log_path = path / "train.log"  # only a study writes these two
        self.divergence_path = path / "diverged.txt"

    @staticmethod
    def from_model_directory(model_directory: Path) -> "RunLayout":
        """The run that would hold this `final/` or checkpoint."""
        outer = RunLayout(model_directory.parent.parent)
        return outer if outer.checkpoints_directory == model_directory.parent else RunLayout(model_directory.parent)

    def holds_run(self) -> bool:
        return self.record_path.is_file() and self.config_path.is_file()

    def get_checkpoint_directory(self, step: int) -> Path:
        return self.checkpoints_directory / f"step-{step:08}"

    def list_checkpoints(self) -> dict[int, Path]:
        """By step, oldest first."""
        steps = {path.name.removeprefix("step-"): path for path in self.checkpoints_directory.glob("step-*")}
        return dict(sorted((int(step), path) for step, path in steps.items() if step.isdecimal()))
