"""What may travel as JSON."""

import dataclasses
import datetime
import decimal
import enum
import math
import pathlib
import re
import uuid
from collections.abc import Iterable, Mapping

_MAX_DEPTH = 200
_MAX_PATH_LENGTH = 200
_MAX_INT = 10**4300  # Python neither writes nor reads a longer one
_SPLIT_CHARACTER = re.compile("[\\ud800-\\udbff][\\udc00-\\udfff]")  # JSON would join the two surrogates
_AS_TEXT = (datetime.timedelta, decimal.Decimal, pathlib.PurePath, uuid.UUID)


def plain(value: object, path: str, *, convert: bool, depth: int = 0) -> object:
    """Return a copy of value in JSON's own types, or raise TypeError.

    A result must have those types already, or its replay would be something else. Arguments only
    tell calls apart, so with `convert` a date, a tuple, a dataclass or a pydantic model will do.
    """
    path = path[:_MAX_PATH_LENGTH]
    if convert:
        value = _converted(value)
    if flaw := ("circular or nested too deeply" if depth > _MAX_DEPTH else _flaw(value)):
        raise TypeError(f"{path} is {flaw}, which JSON cannot keep")
    if isinstance(value, list):
        return [plain(item, f"{path}[{i}]", convert=convert, depth=depth + 1) for i, item in enumerate(value)]
    if isinstance(value, dict):
        return {name: plain(item, f"{path}.{name}", convert=convert, depth=depth + 1) for name, item in value.items()}
    return value


def _flaw(value: object) -> str | None:
    if value is not None and type(value) not in (bool, int, float, str, list, dict):
        return f"of type {type(value).__name__}"
    if isinstance(value, float) and not math.isfinite(value):
        return repr(value)
    if isinstance(value, int) and abs(value) >= _MAX_INT:
        return "an integer of more than 4300 digits"
    if isinstance(value, str) and _SPLIT_CHARACTER.search(value):
        return "a text with a surrogate pair"
    if isinstance(value, dict) and any(type(name) is not str or _flaw(name) for name in value):
        return "a dict with a key that is no plain str"
    return None


def _converted(value: object) -> object:
    if isinstance(value, enum.Enum):
        return _converted(value.value)
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, _AS_TEXT):
        return str(value)
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, tuple | list):
        return list(value)
    if isinstance(value, Mapping):
        return dict(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if hasattr(type(value), "model_fields") and isinstance(value, Iterable):
        return dict(value)  # model_dump could leave a field out
    if type(value).__module__.startswith("pydantic") and type(value).__name__.endswith("Url"):
        return str(value)
    return value
