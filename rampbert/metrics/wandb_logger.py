"""Weights & Biases: start or resume a run with bounded timeouts, and apply a sweep trial's parameters."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

import yaml

from rampbert.config import Config, load_config
from rampbert.config.loading import flatten
from rampbert.utils.errors import UserError
from rampbert.utils.logging import log_info

INIT_TIMEOUT_SECONDS = 20
FINISH_TIMEOUT_SECONDS = 120
USER_PARAMETER_PREFIX = "user"  # sweep parameters with this prefix are for the user's own code


def apply_sweep_values(config: Config) -> Config:
    """In a sweep trial, apply its parameters, enable W&B, and use a subdirectory of `run.dir` for the trial."""
    sweep_id, trial_id = os.environ.get("WANDB_SWEEP_ID"), os.environ.get("WANDB_RUN_ID")
    if not sweep_id:
        return config
    values = {}
    if path := os.environ.get("WANDB_SWEEP_PARAM_PATH"):
        try:
            saved = yaml.safe_load(Path(path).read_bytes())
            values = {name: entry["value"] for name, entry in saved.items() if name not in ("wandb_version", "_wandb")}
        except (OSError, yaml.YAMLError, TypeError, KeyError, AttributeError) as error:
            raise UserError(f"cannot read the sweep's values in {path}: {error}") from None
    overrides = {name: value for name, value in values.items() if name.partition(".")[0] != USER_PARAMETER_PREFIX}
    config = load_config(config, flatten(overrides, "the sweep's parameters") | {"run.use_wandb": True})
    parent = Path(config.run.dir or Path("runs") / f"sweep-{sweep_id}")
    return load_config(config, {"run.dir": parent / (trial_id or os.urandom(4).hex())})


class WandbLogger:
    """Logs to a W&B run. A client error disables logging, and never interrupts training or a checkpoint."""

    def __init__(self, config: Config, directory: Path, run_id: str) -> None:
        import wandb

        self.run: Any = None
        self.owns_run = wandb.run is None  # a run that the user started is left open
        with self._disable_on_error():
            self.run = _init_run(config, directory, run_id) if self.owns_run else wandb.run
            # Dotted keys, as in a sweep, so that W&B shows each key once. A sweep's own parameters are read-only.
            values = flatten(asdict(config), "the config")
            sweep_keys = set(self.run.config.keys()) if os.environ.get("WANDB_SWEEP_ID") else set()
            self.run.config.update({k: v for k, v in values.items() if k not in sweep_keys}, allow_val_change=True)
            self.run.define_metric("*", step_metric="tokens")

    def log(self, record: dict[str, Any]) -> None:
        """Send one metrics record, unless logging has been disabled."""
        if self.run:
            with self._disable_on_error():
                self.run.log(record)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if self.run and self.owns_run:
            with self._disable_on_error():
                self.run.finish(exit_code=int(error_type is not None))

    @contextmanager
    def _disable_on_error(self) -> Iterator[None]:
        import wandb

        try:
            yield
        except Exception as error:  # such as a dead wandb-core, which a signal to the process group also kills
            log_info(f"W&B logging stopped ({error!r:.200}); metrics.jsonl has every record")
            self.run = None
            if self.owns_run:
                with suppress(Exception, SystemExit):  # teardown exits if wandb-core's exit status is not 0
                    wandb.teardown(exit_code=1)
                wandb.run = None  # teardown leaves it set, and the next logger would treat it as the user's run


def _init_run(config: Config, directory: Path, run_id: str) -> Any:
    """Call `wandb.init`, and fall back to offline mode without a login or a connection."""
    import wandb

    options: dict[str, Any] = {
        "dir": directory,
        "resume": "allow",  # offline too, so that `wandb sync` appends each start to the same run
        "settings": wandb.Settings(init_timeout=INIT_TIMEOUT_SECONDS, finish_timeout=FINISH_TIMEOUT_SECONDS),
    }
    if not os.environ.get("WANDB_SWEEP_ID"):  # a sweep agent sets these itself
        options |= {"project": config.run.wandb_project, "id": run_id, "name": directory.resolve().name}
    if wandb.setup().settings.mode not in ("online", "shared"):
        return wandb.init(**options)
    try:
        if wandb.login(prompt=False, verify=False):
            return wandb.init(**options)
        reason = "no login"
    except (wandb.errors.Error, TimeoutError) as error:
        reason = str(error).splitlines()[0]
        wandb.teardown()  # the failed attempt still holds the run's id
    log_info(f"W&B logs offline ({reason}); upload it with `wandb sync {directory}/wandb/offline-run-*`")
    return wandb.init(mode="offline", **options)
