"""List and dict subclasses that render as tables in a terminal and in a notebook."""

import html
from typing import Any

from rampbert.utils.errors import escape_control_characters

MAX_HTML_ROWS = 30
type Grid = list[list[str]]  # rows of formatted cells


class Table(list[dict[str, Any]]):
    """A list of records. table["loss"] is that column, from the records that have it."""

    def __getitem__(self, key: Any) -> Any:
        return [row[key] for row in self if key in row] if isinstance(key, str) else super().__getitem__(key)

    def to_pandas(self) -> Any:
        """Convert to a DataFrame. Requires pandas."""
        import pandas

        return pandas.DataFrame(list(self))

    def format_cells(self, limit: int | None = None) -> Grid:
        """The header and the formatted rows. Beyond `limit` rows, the middle ones are elided."""
        columns = list(dict.fromkeys(name for row in self for name in row))
        rows = [[_format_cell(row.get(name)) for name in columns] for row in self]
        if limit and len(rows) > limit:
            rows = [*rows[: limit // 2], ["…"] * len(columns), *rows[-limit // 2 :]]
        return [columns, *rows]

    def __str__(self) -> str:
        return _render_text(self.format_cells())

    def _repr_html_(self) -> str:
        return _render_html(self.format_cells(MAX_HTML_ROWS))


class Report(dict[str, Any]):
    """A result dict. It renders its scalars first, then each list or dict of records as a table."""

    def _format_grids(self) -> list[Grid]:
        scalars, tables = [], []
        for name, value in self.items():
            if isinstance(value, dict):
                value = [{name: label} | row for label, row in value.items()]
            if not isinstance(value, list):
                scalars.append([name, _format_cell(value)])
            elif value:
                tables.append(Table(value).format_cells())
        return [grid for grid in [scalars, *tables] if grid]

    def __str__(self) -> str:
        return "\n\n".join(map(_render_text, self._format_grids()))

    def _repr_html_(self) -> str:
        return "".join(map(_render_html, self._format_grids()))


def _format_cell(value: Any) -> str:
    if isinstance(value, list):
        return " ".join(map(_format_cell, value))
    if isinstance(value, float):
        return f"{value:,.0f}" if 1e3 <= abs(value) < 1e12 else f"{value:.4g}"
    text = "" if value is None else f"{value:,}" if type(value) is int else str(value)
    return escape_control_characters(text)


def _render_text(grid: Grid) -> str:
    widths = [max(map(len, column)) for column in zip(*grid, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in grid)


def _render_html(grid: Grid) -> str:
    rows = ("<tr>" + "".join(f"<td>{html.escape(cell)}</td>" for cell in row) + "</tr>" for row in grid)
    return f"<table>{''.join(rows)}</table>"
