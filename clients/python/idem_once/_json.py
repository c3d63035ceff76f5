"""What may travel as JSON."""

import dataclasses
import datetime
import decimal
import enum
import math
import pathlib
import uuid
from collections.abc import Iterable, Mapping

_MAX_DEPTH = 200
_AS_TEXT = (datetime.timedelta, decimal.Decimal, pathlib.PurePath, uuid.UUID)


def plain(value: object, path: str, *, convert: bool, depth: int = 0) -> object:
    """Return a copy of value in JSON's own types, or raise TypeError.

    A result must have those types already, or its replay would be something else. Arguments only
    tell calls apart, so with `convert` a date, a tuple, a dataclass or a pydantic model will do.
    """
    if depth > _MAX_DEPTH:
        raise TypeError(f"{path[:200]} is circular or nested too deeply, which JSON cannot keep")
    if convert:
        value = _converted(value)
    if value is None or type(value) in (str, bool, int) or (type(value) is float and math.isfinite(value)):
        return value
    if type(value) is list:
        return [plain(item, f"{path}[{i}]", convert=convert, depth=depth + 1) for i, item in enumerate(value)]
    if type(value) is dict and all(type(name) is str for name in value):
        return {name: plain(item, f"{path}.{name}", convert=convert, depth=depth + 1) for name, item in value.items()}
    what = f"of type {type(value).__name__}"
    if type(value) is dict:
        what = "a dict with a key that is no str"
    elif type(value) is float:
        what = repr(value)
    raise TypeError(f"{path[:200]} is {what}, which JSON cannot keep")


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
