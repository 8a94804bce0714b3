"""What `rampbert.train` returns, and what its callbacks receive."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from rampbert.config import Config
from rampbert.metrics.logger import MetricsRecord, read_metrics
from rampbert.model.encoder import BERT
from rampbert.utils.display import Report, Table
from rampbert.utils.errors import Diverged
from rampbert.utils.run_layout import RunLayout


@dataclass(repr=False)
class Run:
    """A run's resolved config, its plain model and its directory."""

    config: Config
    get_model: Callable[[], BERT]
    dir: Path
    stop_requested: bool = False

    @cached_property
    def model(self) -> BERT:
        """After sharded training it is loaded on first use, because each rank would hold a complete copy."""
        return self.get_model()

    @property
    def finished(self) -> bool:
        return RunLayout(self.dir).final_directory.is_dir()

    @property
    def metrics(self) -> Table:
        return read_metrics(self.dir)

    def stop(self) -> None:
        """From a callback: save after this step and return. The run can be resumed."""
        self.stop_requested = True

    def summary(self) -> Report:
        """The latest value of the main metrics. After an early stop, the validation metrics are the best model's."""
        metrics = self.metrics
        latest = {name: value for record in metrics for name, value in record.items()}
        validations = [record for record in metrics if "val_loss" in record]
        if validations and validations[0]["step"] == 0:
            latest["initial_val_loss"] = validations.pop(0)["val_loss"]
        if validations and self.finished and (limit := self.config.train.early_stop_patience):
            best = min(validations, key=lambda record: math.inf if record["val_loss"] is None else record["val_loss"])
            if len(validations) - validations.index(best) > limit:
                latest |= {name: value for name, value in best.items() if name != "step"}
        names = ("step", "tokens", "elapsed_s", "loss", "initial_val_loss", "val_loss", "val_accuracy", "test_loss")
        return Report({"dir": str(self.dir), "finished": self.finished} | {k: latest[k] for k in names if k in latest})

    def describe_result(self) -> str:
        """Where a finished run's model is; and with `model.init_from`, whether training improved it."""
        summary = self.summary() if self.config.model.init_from else {}
        directory = RunLayout(self.dir).final_directory
        if (before := summary.get("initial_val_loss")) is None:
            return f"the model is in {directory}"
        after = math.nan if summary["val_loss"] is None else summary["val_loss"]
        losses = f"val_loss was {before:.4f} before training, and is {after:.4f} after"
        if self.is_worse:
            return f"{losses}: the model in {directory} is WORSE than {self.config.model.init_from}"
        return f"{losses}; the model is in {directory}"

    @property
    def is_worse(self) -> bool:
        """Whether the validation loss is above that of `model.init_from` before training."""
        summary = self.summary() if self.config.model.init_from else {}
        before = summary.get("initial_val_loss")
        return before is not None and (summary["val_loss"] is None or summary["val_loss"] > before)

    def raise_for_outcome(self) -> None:
        """Raise the exception whose exit status tells a script that the run gave no usable model."""
        if not self.finished:
            raise KeyboardInterrupt  # stopped by Ctrl-C, and saved
        if self.is_worse:
            raise Diverged("training raised the validation loss; lower train.max_lr or train.epochs, or add text")

    def __repr__(self) -> str:
        return f"Run(dir={str(self.dir)!r}, finished={self.finished})"

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()


type Callback = Callable[[Run, MetricsRecord], object]  # called with each metrics record, on every rank
