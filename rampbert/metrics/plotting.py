"""Plots of runs and schedules. They do not use pyplot, so they have no global state and need no display."""

import io
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, ScalarFormatter

from rampbert.metrics.logger import MetricsRecord, read_metrics
from rampbert.utils.errors import UserError
from rampbert.utils.filesystem import PathLike

X_AXES = {"steps": ("step", "Optimizer steps"), "tokens": ("tokens", "Tokens"), "time": ("elapsed_s", "Seconds")}
# The Okabe-Ito palette, which color-blind readers can distinguish.
COLORS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"]
LINE_STYLES = ["-", "--", ":", "-."]


class Plot(Figure):
    """A Figure that a notebook displays without pyplot."""

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png", dpi=120)
        return buffer.getvalue()


def plot(runs: Iterable[Any] | dict[str, Any], x: str = "tokens", out: PathLike | None = None) -> Plot:
    """Plot the loss, batch size and learning rate of each run (a Run or its directory), against steps, tokens or time.

    The keys of a dict are the labels.
    """
    sources = runs.values() if isinstance(runs, dict) else runs
    directories = [Path(getattr(run, "dir", run)).expanduser() for run in sources]
    names = list(runs) if isinstance(runs, dict) else [directory.resolve().name for directory in directories]
    labels = names if len(set(names)) == len(names) else list(map(str, directories))
    return plot_metrics(dict(zip(labels, map(read_metrics, directories), strict=True)), x, out)


def plot_metrics(curves: dict[str, list[MetricsRecord]], x: str = "tokens", out: PathLike | None = None) -> Plot:
    """As `plot`, from the metrics records of each label. Without any loss, as in a dry run, its panel is omitted."""
    field, x_label = _get_x_axis(x)
    has_loss = any("loss" in record for records in curves.values() for record in records)
    figure = Plot(figsize=(6.4, 6.4 if has_loss else 4.0), layout="constrained")
    panels = figure.subplots(2 + has_loss, sharex=True, height_ratios=[2.4] * has_loss + [1, 1])
    *_, batch_panel, lr_panel = panels

    handles = []
    for index, (label, records) in enumerate(curves.items()):
        train_records = [record for record in records if "lr" in record]
        if not train_records:
            raise UserError(f"{label} has logged no steps yet")
        style, xs = _get_style(index), _get_column(train_records, field)
        handles += batch_panel.step(xs, _get_column(train_records, "batch_size"), where="pre", linewidth=1.4, **style)
        lr_panel.plot(xs, _get_column(train_records, "lr"), linewidth=1.4, **style)
        if not np.isnan(noise_scale := _get_column(train_records, "noise_scale")).all():
            batch_panel.plot(xs, noise_scale, ".", markersize=2.5, alpha=0.6, color=style["color"])
            batch_panel.set_title("dots: gradient noise scale", loc="right", fontsize=8, pad=2)
        if has_loss:
            losses, (val_xs, val_losses) = _get_column(train_records, "loss"), _get_validation_curve(records, field)
            panels[0].plot(xs, losses, linewidth=0.8, alpha=0.35 if len(val_xs) else 1, **style)
            panels[0].plot(val_xs, val_losses, marker="o", markersize=4, linewidth=1.4, **style)

    if has_loss:
        panels[0].set_ylabel("Masked-token loss")
        panels[0].set_title("faint: training; dots: validation", loc="right", fontsize=8, pad=2)
        _add_legend(panels[0], handles, list(curves))
    batch_panel.set_yscale("log", base=2)
    batch_panel.yaxis.set_major_formatter(ScalarFormatter())
    batch_panel.set_ylabel("Batch size")
    lr_panel.set(ylabel="Learning rate", ylim=(0, None))
    return _finish_figure(figure, x_label, out)


def plot_seed_bands(
    curves: Mapping[str, Sequence[list[MetricsRecord]]], x: str, out: PathLike | None = None, note: str = ""
) -> Plot:
    """Plot each label's mean validation loss with a min-max band, from the metrics records of each of its seeds."""
    field, x_label = _get_x_axis(x)
    figure = Plot(figsize=(6.4, 4.4), layout="constrained")
    panel, handles = figure.subplots(), []
    for index, seeds in enumerate(curves.values()):
        seed_curves = [_get_validation_curve(records, field) for records in seeds]
        # Seeds differ in their times, and under a time budget in their validation counts, so they align by index.
        point_count = max(len(xs) for xs, _ in seed_curves)
        points = np.array([[_resample(values, point_count) for values in curve] for curve in seed_curves])
        xs, losses, style = points[:, 0].mean(0), points[:, 1], _get_style(index)
        handles += panel.plot(xs, losses.mean(0), marker="o", markersize=4, markevery=[-1], linewidth=1.4, **style)
        panel.fill_between(xs, losses.min(0), losses.max(0), color=style["color"], alpha=0.2, linewidth=0)
        panel.vlines(xs[-1], *np.sort(losses[:, -1])[[0, -1]], color=style["color"])  # one point has no band
    panel.set_ylabel("Validation loss")
    panel.set_title(note, loc="left", fontsize=8, pad=2)
    panel.set_title("line: mean of the seeds; band: range", loc="right", fontsize=8, pad=2)
    _add_legend(panel, handles, list(curves))
    return _finish_figure(figure, x_label, out)


def _get_x_axis(x: str) -> tuple[str, str]:
    if x not in X_AXES:
        raise UserError(f"x must be one of {', '.join(X_AXES)}, not {x!r}")
    return X_AXES[x]


def _get_style(index: int) -> dict[str, Any]:
    line_index, color_index = divmod(index, len(COLORS))
    return {"color": COLORS[color_index], "linestyle": LINE_STYLES[line_index % len(LINE_STYLES)]}


def _get_validation_curve(records: list[MetricsRecord], field: str) -> tuple[np.ndarray, np.ndarray]:
    """`field` and the loss at each validation. Only training records have `field`, so it is interpolated by step."""
    train_records, val_records = ([record for record in records if name in record] for name in ("lr", "val_loss"))
    train_steps, train_xs = _get_column(train_records, "step"), _get_column(train_records, field)
    val_steps = _get_column(val_records, "step")
    xs = val_steps if field == "step" else np.interp(val_steps, train_steps, train_xs)
    return xs, _get_column(val_records, "val_loss")


def _resample(values: np.ndarray, count: int) -> np.ndarray:
    return np.interp(np.linspace(0, len(values) - 1, count), np.arange(len(values)), values)


def _add_legend(panel: Axes, handles: list[Any], labels: list[str]) -> None:
    for text in panel.legend(handles, labels, frameon=False).get_texts():
        text.set_parse_math(False)  # a $ in a label must not start math text


def _finish_figure(figure: Plot, x_label: str, out: PathLike | None) -> Plot:
    figure.axes[-1].set(xlabel=x_label, xlim=(0, None))
    figure.axes[-1].xaxis.set_major_formatter(EngFormatter(sep=""))
    for panel in figure.axes:
        panel.spines[["top", "right"]].set_visible(False)
        panel.grid(alpha=0.25, linewidth=0.5)
    figure.align_ylabels()
    if out:
        _save_figure(figure, Path(out).expanduser())
    return figure


def _save_figure(figure: Figure, path: Path) -> None:
    if path.suffix.lower() not in (".png", ".pdf", ".svg", ".jpg"):
        raise UserError(f"{path}: the file name of a plot must end in .png, .pdf, .svg or .jpg")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=200)


def _get_column(records: list[MetricsRecord], name: str) -> np.ndarray:
    return np.array([record.get(name) for record in records], float)
