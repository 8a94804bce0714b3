"""Parse a label column: class names or regression targets, with inconsistent spellings and missing values."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from typing import Any

from rampbert.utils.errors import UserError

MISSING_MARKERS = {"", "na", "n/a", "#n/a", "<na>", "nan", "null"}
MAX_AMBIGUOUS_VALUES = 20


def normalize_label(label: Any) -> str:
    """Canonicalize a label, ignoring case and equating 1 with 1.0. Codes such as 007 and 1.10 stay distinct."""
    text = unicodedata.normalize("NFKC", "" if label is None else str(label)).strip().casefold()
    return re.sub(r"^(-?\d+)\.0+$", r"\1", text)


def find_missing_markers(labels: Sequence[Any]) -> set[str]:
    """The normalized labels that mean "missing". Among uppercase codes such as EU and APAC, NA is a class."""
    present = {str(label).strip() for label in labels if normalize_label(label) not in MISSING_MARKERS}
    are_codes = len(present) > 1 and all(re.fullmatch("(?!NO$|NEG$|FALSE$)[A-Z]{2,5}", label) for label in present)
    return MISSING_MARKERS - {"na"} if are_codes else MISSING_MARKERS


def choose_class_names(labels: Sequence[Any]) -> list[str]:
    """The most frequent spelling of each class, as written, in the order of the normalized labels."""
    spellings = Counter(str(label).strip() for label in labels).most_common()
    names = {normalize_label(spelling): spelling for spelling, _ in reversed(spellings)}
    return [names[key] for key in sorted(names)]


def infer_regression(labels: Sequence[Any], column_name: str) -> bool:
    """Whether the labels are regression targets. Raises UserError if decimal labels could also be class codes."""
    spellings = sorted({str(label).strip() for label in labels})
    numbers = list(filter(is_number, spellings))
    if 2 * len(numbers) <= len(spellings) or all(float(number).is_integer() for number in numbers):
        return False
    if not any(isinstance(label, str) for label in labels) or numbers != spellings:
        return True  # the file has a numeric dtype; or a label is not numeric, which the caller then reports

    values = set(map(float, numbers))
    decimal_lengths = {len(number.partition(".")[2]) for number in numbers}
    has_irregular_zeros = any(
        re.match(r"-?0\d", number) or (len(decimal_lengths) > 1 and re.search(r"\.\d+0$", number)) for number in numbers
    )
    is_rating_scale = all((4 * value).is_integer() for value in values) or all(abs(value) <= 1 for value in values)
    is_repetitive = len(values) <= min(MAX_AMBIGUOUS_VALUES, len(labels) / 2)
    if has_irregular_zeros or (is_repetitive and not is_rating_scale):
        raise UserError(
            f"{column_name} has labels such as {', '.join(numbers[:4])}, which may be class codes or regression "
            "targets; pass --no-regression for classes, or --regression"
        )
    return True


def is_number(text: str) -> bool:
    """Whether `text` parses as a finite float."""
    try:
        return math.isfinite(float(text))
    except ValueError:
        return False
