"""A study's results: one row per run, one cell per variant and learning rate, and each variant's best cell."""

from statistics import fmean, stdev
from typing import Any

from rampbert.studies.run_summary import METRIC_NAMES, summarize_run
from rampbert.studies.trials import Trial
from rampbert.utils.display import Table
from rampbert.utils.errors import UserError

type Row = dict[str, Any]
STATUS_PRECEDENCE = ("diverged", "failed", "unfinished", "finished")  # a cell has the first one among its seeds
MAX_ERROR_LENGTH = 500


def read_row(trial: Trial, error: str | None = None) -> Row:
    """The trial's row of results.csv. `error` is the cause of its failure in a worker."""
    summary: Row = {"status": "failed"} | dict.fromkeys(METRIC_NAMES)
    try:
        summary = summary if error else summarize_run(trial.layout)
    except UserError as read_error:  # a corrupt run directory must not end the study
        error = str(read_error)
    train = trial.config.train
    return (
        {"variant": trial.variant, "lr_multiplier": trial.lr_multiplier, "max_lr": train.max_lr, "seed": train.seed}
        | summary
        | {"run_directory": str(trial.layout.path), "error": error and " ".join(error.split())[:MAX_ERROR_LENGTH]}
    )


def aggregate_seeds(rows: list[Row]) -> Table:
    """The cells. One has metrics only if all of its seeds finished: the mean of the remaining ones would be biased."""
    groups: dict[tuple[str, float], list[Row]] = {}
    for row in rows:
        groups.setdefault((row["variant"], row["lr_multiplier"]), []).append(row)
    cells = Table()
    for seed_rows in map(Table, groups.values()):
        cell = {name: seed_rows[0][name] for name in ("variant", "lr_multiplier", "max_lr")}
        cell["status"] = min(seed_rows["status"], key=STATUS_PRECEDENCE.index)
        cell |= dict.fromkeys(["val_loss", "val_loss_std", "steps", "tokens", "seconds"])
        if cell["status"] == "finished":
            cell |= {name: fmean(seed_rows[name]) for name in ("val_loss", "steps", "tokens", "seconds")}
            cell["val_loss_std"] = stdev(seed_rows["val_loss"]) if len(seed_rows) > 1 else None
        cells.append(cell)
    return cells


def select_best_cells(cells: Table) -> dict[str, Row]:
    """By variant, the finished cell with the lowest loss. Its `edge` names its end of the grid, if any."""
    lowest, highest = min(cells["lr_multiplier"]), max(cells["lr_multiplier"])
    edges = {lowest: "lowest", highest: "highest"} if lowest < highest else {}
    best: dict[str, Row] = {}
    for cell in (cell for cell in cells if cell["status"] == "finished"):
        if cell["variant"] not in best or cell["val_loss"] < best[cell["variant"]]["val_loss"]:
            best[cell["variant"]] = cell | {"edge": edges.get(cell["lr_multiplier"])}
    return best
