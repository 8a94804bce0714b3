"""Declare config fields, and parse and validate their raw values according to their type annotations."""

import copy
import dataclasses
import math
import operator
import os
import reprlib
from decimal import Decimal, InvalidOperation
from types import NoneType, UnionType
from typing import Any, ClassVar, Literal, Union, get_args, get_origin

from rampbert.utils.errors import UserError

NULL_STRINGS = {"", "~", "null", "none"}
BOOLEANS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
BOUNDS = {"at_least": operator.ge, "above": operator.gt, "at_most": operator.le, "below": operator.lt}
MAX_INTEGER = 2**63 - 1
AUTO = "auto"


def config_field(
    default: Any, doc: str, mutable_on_resume: bool = False, allow_auto: bool = False, **bounds: float
) -> Any:
    """A dataclass field with its description for docs/config.md. `bounds` takes the keys of BOUNDS."""
    metadata = {"doc": doc, "mutable_on_resume": mutable_on_resume, "allow_auto": allow_auto, "bounds": bounds}
    return dataclasses.field(default_factory=lambda: copy.copy(default), metadata=metadata)


class ConfigSection:
    """Parses and validates its fields on construction. Slots make assignment to a misspelled key an error.

    A field that is given as `auto` still holds a number, so that a loop of the user's own can read it. Its name stays
    in `auto_keys` until the field is assigned, and until then a run replaces the number with the one that it derives.

    `given_keys` are the fields that the user has set, as opposed to a default or a built-in config. `load_config` knows
    them exactly; the constructor counts those that differ from their default.
    """

    __slots__ = ("auto_keys", "given_keys")
    __dataclass_fields__: ClassVar[dict[str, Any]]
    name: ClassVar[str]
    auto_keys: frozenset[str]
    given_keys: frozenset[str]

    def __post_init__(self) -> None:
        auto_keys, given_keys = [], []
        for field in dataclasses.fields(self):
            raw = getattr(self, field.name)
            if field.metadata["allow_auto"] and str(raw).strip().lower() == AUTO:
                auto_keys.append(field.name)
                raw = field.default_factory()  # type: ignore[operator]
            setattr(self, field.name, value := _parse_field(f"{self.name}.{field.name}", field, raw))
            given_keys += [field.name] * (value != field.default_factory())  # type: ignore[operator]
        self.auto_keys = frozenset(auto_keys)
        self.validate()
        self.given_keys = frozenset(given_keys)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in getattr(self, "auto_keys", ()):
            self.auto_keys -= {name}
        if name in self.__dataclass_fields__ and hasattr(self, "given_keys"):
            self.given_keys |= {name}

    def to_dict(self) -> dict[str, Any]:
        """The keys and values as a file would give them."""
        return dataclasses.asdict(self) | dict.fromkeys(self.auto_keys, AUTO)

    def validate(self) -> None:
        """Raise UserError for an invalid combination of individually valid keys."""


def is_null(value: Any) -> bool:
    """Whether `value` is None, or a string that spells null."""
    return value is None or (isinstance(value, str) and value.strip().lower() in NULL_STRINGS)


def _parse_field(name: str, field: dataclasses.Field[Any], raw: Any) -> Any:
    if name == "train.batch_schedule" and callable(raw):  # sampled, so that it can be saved and compared on resume
        raw = [[percent / 100, raw(percent / 100)] for percent in range(101)]
    value = _parse_value(name, field.type, 0 if name == "train.micro_batch_size" and is_null(raw) else raw)
    for bound, limit in field.metadata.get("bounds", {}).items():
        for number in value if isinstance(value, list) else [value]:
            if number is not None and not BOUNDS[bound](number, limit):
                raise UserError(f"{name} must be {bound.replace('_', ' ')} {limit}, not {number}")
    return value


def _parse_section(name: str, section: type[ConfigSection], raw: Any) -> ConfigSection:
    keys = [field.name for field in dataclasses.fields(section)]
    if isinstance(raw, section):
        return raw
    if not isinstance(raw, dict) or set(raw) - set(keys):
        raise UserError(f"{name} must be a mapping with the keys {', '.join(keys)}, not {reprlib.repr(raw)}")
    try:
        return section(**raw)
    except UserError as error:
        raise UserError(str(error).replace(section.name, name)) from None


def _parse_value(name: str, annotation: Any, raw: Any) -> Any:
    def create_error(expected: str) -> UserError:
        return UserError(f"{name} must be {expected}, not {reprlib.repr(raw)}")

    origin, options = get_origin(annotation), get_args(annotation)
    if origin in (Union, UnionType):
        if NoneType in options and is_null(raw):
            return None
        # For `str | list[str]`, a list value selects the list type.
        list_types = [option for option in options if get_origin(option) is list]
        return _parse_value(name, list_types[0] if list_types and isinstance(raw, list | tuple) else options[0], raw)
    if origin is list:
        if isinstance(raw, str) and options[0] is not str:
            raw = raw.split(",")
        items = raw if isinstance(raw, list | tuple) else [] if is_null(raw) else [raw]
        return [_parse_value(name, options[0], item) for item in items]
    if origin is dict:
        entries = {} if is_null(raw) else raw
        if not isinstance(entries, dict):
            raise create_error("a mapping of names")
        return {str(key): _parse_section(f"{name}.{key}", options[1], entry) for key, entry in entries.items()}
    if isinstance(raw, list | tuple | dict):
        raise create_error("a single value")

    text = os.fspath(raw) if isinstance(raw, os.PathLike) else str(raw)
    if origin is Literal:
        choices = {choice.lower(): choice for choice in options}
        if text.strip().lower() not in choices:
            raise create_error("one of " + ", ".join(options))
        return choices[text.strip().lower()]
    if annotation is str:
        if raw is None or not text:
            raise create_error("a non-empty string")
        return text
    if annotation is bool:
        if text.strip().lower() not in BOOLEANS:
            raise create_error("true or false")
        return BOOLEANS[text.strip().lower()]

    try:
        number = Decimal(text)  # int() rejects 1e6, and float() rounds large integers
    except InvalidOperation:
        raise create_error("a number") from None
    if not number.is_finite() or math.isinf(float(number)):
        raise create_error("a finite number")
    if annotation is float:
        return float(number)
    if number != number.to_integral_value() or abs(number) > MAX_INTEGER:
        raise create_error("an integer below 2**63")
    return int(number)
