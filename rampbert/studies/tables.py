"""Format a study's results as CSV, Markdown and LaTeX. In each, a variant's name is literal text."""

import csv
import io
import re
from collections.abc import Callable
from dataclasses import dataclass

from rampbert.studies.results import Row, select_best_cells
from rampbert.utils.display import Grid, Table
from rampbert.utils.errors import escape_control_characters

LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {character: f"{{{character}}}" for character in "[*"}  # at the start of a row, they would be arguments of \\
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
)


@dataclass(frozen=True)
class Markup:
    """What differs between the cells of the Markdown and the LaTeX table."""

    escape: Callable[[str], str]
    bold_template: str
    times: str
    plus_minus: str
    dagger: str


MARKDOWN = Markup(lambda text: re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", text), "**{}**", "×", "±", "†")
LATEX = Markup(lambda text: text.translate(LATEX_ESCAPES), r"\textbf{{{}}}", r"$\times$", r"$\pm$", r"$^\dagger$")


def format_csv(rows: list[Row]) -> str:
    buffer = io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n")
    writer.writerow(rows[0])
    writer.writerows([_escape_formula(v) if isinstance(v, str) else v for v in row.values()] for row in rows)
    return buffer.getvalue()


def format_markdown(cells: Table, warning: str | None) -> str:
    (header, *rows), caption = _format_cells(cells, warning, MARKDOWN)
    alignments = ["---", *["---:"] * (len(header) - 1)]
    return "".join(f"| {' | '.join(row)} |\n" for row in [header, alignments, *rows]) + f"\n{caption}\n"


def format_latex(cells: Table, warning: str | None) -> str:
    grid, caption = _format_cells(cells, warning, LATEX)
    header, *rows = (" & ".join(row) + r" \\" for row in grid)
    lines = [r"% Requires \usepackage{booktabs}.", r"\begin{table}", r"\centering", rf"\caption{{{caption}}}"]
    lines += [rf"\begin{{tabular}}{{l{'r' * (len(grid[0]) - 1)}}}", r"\toprule", header, r"\midrule", *rows]
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", r"\end{table}", ""])


def _format_cells(cells: Table, warning: str | None, markup: Markup) -> tuple[Grid, str]:
    """The header and a row for each variant, and the caption."""
    best_cells = select_best_cells(cells)
    rows = {variant: [markup.escape(variant)] for variant in cells["variant"]}
    for cell in cells:
        text, best = cell["status"], best_cells.get(cell["variant"])
        if cell["val_loss"] is not None:
            text = f"{cell['val_loss']:.3f}"
        if cell["val_loss_std"] is not None:
            text += f" {markup.plus_minus} {cell['val_loss_std']:.3f}"
        if best and best["lr_multiplier"] == cell["lr_multiplier"]:
            text = markup.bold_template.format(text) + (markup.dagger if best["edge"] else "")
        rows[cell["variant"]].append(text)
    for variant, row in rows.items():
        best = best_cells.get(variant)
        row += [f"{best['max_lr']:.3g}", f"{best['steps']:,.0f}"] if best else ["", ""]
    multipliers = [f"{markup.times}{multiplier:g}" for multiplier in dict.fromkeys(cells["lr_multiplier"])]

    caption = "Validation loss by learning rate multiplier"
    if any(value is not None for value in cells["val_loss_std"]):
        caption += f", as the mean {markup.plus_minus} standard deviation over seeds"
    caption += ". Each variant's best is in bold."
    if any(best["edge"] for best in best_cells.values()):
        caption += f" {markup.dagger} At the edge of the grid: a learning rate outside it may be better."
    if warning:
        caption += f" Warning: {markup.escape(warning)}."
    return [["Variant", *multipliers, "Best learning rate", "Steps"], *rows.values()], caption


def _escape_formula(text: str) -> str:
    """A spreadsheet evaluates a field that starts with one of =+-@, unless an apostrophe precedes it."""
    text = escape_control_characters(text)
    return f"'{text}" if text.lstrip().startswith(tuple("=+-@")) else text
