"""The rows of a report: one for each contender or case, with its measurements, or with "error" or "skipped"."""

from collections.abc import Callable
from typing import Any

from rampbert.utils.display import Table

type Row = dict[str, Any]
MAX_ERROR_CHARACTERS = 4000
MAX_CELL_CHARACTERS = 100


def describe_error(error: Exception) -> Row:
    return {"ok": False, "error": f"{type(error).__name__}: {error}".strip()[-MAX_ERROR_CHARACTERS:]}


def capture_error(measure: Callable[[], Row]) -> Row:
    """Return the result of `measure`, or a description of its exception, so that the other rows are still measured."""
    try:
        return measure()
    except Exception as error:
        return describe_error(error)


def add_ratios(rows: list[Row]) -> list[Row]:
    """Add each contender's speed as a multiple of that of the fastest baseline with the same "case"."""

    def get_speed(row: Row) -> float:
        return row.get("tokens_per_s") or (1 / row["seconds"] if "seconds" in row else 0)

    def add_ratio(row: Row) -> Row:
        speeds = [get_speed(other) for other in rows if other.get("is_baseline") and other["case"] == row.get("case")]
        return row | {"ratio": get_speed(row) / max(speeds)} if get_speed(row) and any(speeds) else row

    return list(map(add_ratio, rows))


def format_table(rows: list[Row]) -> str:
    """Omit nested values, and all but the last line of a traceback."""

    def shorten_value(value: Any) -> Any:
        return value.rpartition("\n")[2][:MAX_CELL_CHARACTERS] if isinstance(value, str) else value

    def select_cells(row: Row) -> Row:
        return {name: shorten_value(row[name]) for name in row if name != "is_baseline" and type(row[name]) is not dict}

    return str(Table(map(select_cells, rows)))
