"""`rampbert study`: train variants × learning rates × seeds, and write the results, tables and plots."""

import os
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rampbert.metrics.logger import read_metrics
from rampbert.metrics.plotting import X_AXES, plot_seed_bands
from rampbert.studies.pool import run_trials
from rampbert.studies.results import Row, aggregate_seeds, read_row, select_best_cells
from rampbert.studies.run_summary import describe_incomparable_losses
from rampbert.studies.study_file import read_study
from rampbert.studies.tables import format_csv, format_latex, format_markdown
from rampbert.studies.trials import Trial, create_trials, interleave_variants
from rampbert.utils.display import Report, Table
from rampbert.utils.errors import UserError
from rampbert.utils.filesystem import PathLike, acquire_file_lock, write_text
from rampbert.utils.logging import log_info


def study(path: PathLike, out: PathLike, jobs: int = 1, overrides: Mapping[str, Any] | None = None) -> Report:
    """Run the study file `path`, `jobs` runs at a time, and continue from what the directory `out` already has.

    `overrides` apply after the file's `common`. A run that fails raises nothing: the report counts it in `failed`.
    """
    if not isinstance(jobs, int) or jobs < 1:
        raise UserError(f"jobs must be an integer of at least 1, not {jobs!r}")
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise UserError("a study cannot run under torchrun; start it once, and use --jobs for several GPUs")
    path, output_directory = Path(path).expanduser(), Path(out).expanduser()
    trials = create_trials(read_study(path, overrides), output_directory / "runs")
    try:
        output_directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"cannot create the output directory {output_directory}: {error.strerror}") from None

    with acquire_file_lock(output_directory / ".study.lock", f"another live study is using {output_directory}"):
        for stale_path in _get_summary_paths(output_directory, path.stem).values():
            stale_path.unlink(missing_ok=True)  # an interrupted study must not leave those of an earlier grid
        rows = _complete_trials(trials, jobs, output_directory / "results.csv")
        return _summarize_study(rows, output_directory, path.stem)


def _complete_trials(trials: list[Trial], jobs: int, results_path: Path) -> dict[Trial, Row]:
    """Train each trial that has neither finished nor diverged, and keep `results_path` current."""
    rows = {trial: read_row(trial) for trial in trials}
    pending = [trial for trial in interleave_variants(trials) if rows[trial]["status"] in ("unfinished", "failed")]
    done_count = len(trials) - len(pending)

    def record_result(trial: Trial, error: str | None) -> None:
        nonlocal done_count
        row = rows[trial] = read_row(trial, error)
        done_count += 1
        write_text(results_path, format_csv(list(rows.values())))
        outcome = (
            f"val_loss {row['val_loss']:.4f} in {row['seconds']:,.1f} s"
            if row["status"] == "finished"
            else row["status"]
        )
        cause = f": {row['error']} (see {trial.layout.log_path})" if row["error"] else ""
        label = f"{trial.variant}, ×{trial.lr_multiplier:g}, seed {row['seed']}"
        log_info(f"[{done_count}/{len(trials)}] {label}: {outcome}{cause}")

    write_text(results_path, format_csv(list(rows.values())))
    log_info(f"{len(trials):,} runs: {done_count:,} reused, {len(pending):,} to train")
    run_trials(pending, min(jobs, len(trials)), record_result)
    return rows


def _summarize_study(rows: dict[Trial, Row], output_directory: Path, name: str) -> Report:
    cells, paths = aggregate_seeds(list(rows.values())), _get_summary_paths(output_directory, name)
    best_cells = select_best_cells(cells)
    best_layouts = {
        variant: [t.layout for t in rows if (t.variant, t.lr_multiplier) == (variant, cell["lr_multiplier"])]
        for variant, cell in best_cells.items()
    }
    warning = describe_incomparable_losses({variant: layouts[0] for variant, layouts in best_layouts.items()})
    write_text(paths["markdown"], format_markdown(cells, warning))
    write_text(paths["latex"], format_latex(cells, warning))
    curves = {variant: [read_metrics(layout.path) for layout in layouts] for variant, layouts in best_layouts.items()}
    for x_axis in X_AXES if curves else ():
        plot_seed_bands(
            curves, x_axis, paths[x_axis], "not all losses are comparable: see the table" if warning else ""
        )

    for variant, cell in best_cells.items():
        if cell["edge"]:
            log_info(f"{variant}: the best multiplier, ×{cell['lr_multiplier']:g}, is the {cell['edge']} in `rates`")
    counts = Counter(row["status"] for row in rows.values())
    report = Report({"out": str(output_directory)} | {key: counts[key] for key in ("finished", "diverged", "failed")})
    return Report(report | ({"warning": warning} if warning else {}), cells=cells, best=Table(best_cells.values()))


def _get_summary_paths(output_directory: Path, name: str) -> dict[str, Path]:
    """The files of the two tables, and of the plot for each x axis."""
    suffixes = {"markdown": "table.md", "latex": "table.tex"} | {x_axis: f"{x_axis}.png" for x_axis in X_AXES}
    return {key: output_directory / f"{name}-{suffix}" for key, suffix in suffixes.items()}
