"""Rows that a program has in memory, such as those of a data frame."""

import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from decimal import Decimal
from typing import Any

from pydantic_core import to_jsonable_python

from sluicegate.batch.input.rows import Row, Unusable
from sluicegate.model.errors import BadInput


def memory_rows(
    records: Iterable[Mapping[str, Any]], used: Callable[[tuple[str, ...]], Iterable[str]]
) -> Iterator[Row]:
    """The `used` fields become JSON values, and the others are not looked at."""
    for number, record in enumerate(records, 1):
        if not isinstance(record, Mapping):
            raise BadInput(f"row {number}: a row must be a dict, not {type(record).__name__}")
        fields = {str(name): value for name, value in record.items()}
        for name in used(tuple(fields)):
            try:
                fields[name] = _plain(fields[name])
            except (ValueError, RecursionError):
                kind = type(fields[name]).__name__
                fields[name] = Unusable.because(kind, f"holds a value that is not JSON ({kind})")
        yield Row(f"row {number}", fields)


def _plain(value: Any) -> Any:
    """Whatever marks a missing value becomes None. Raises ValueError."""
    if type(value) in (str, int, bool) or value is None:
        return value
    if type(value).__name__ in ("NAType", "NaTType"):  # pandas' own
        return None
    if hasattr(value, "dtype") and hasattr(value, "tolist"):  # NumPy's scalars and arrays
        # In nanoseconds, a time would become a bare number.
        unit = {"M": "datetime64[us]", "m": "timedelta64[us]"}.get(getattr(value.dtype, "kind", ""))
        return _plain((value.astype(unit) if unit else value).tolist())
    match value:
        case float():
            return None if math.isnan(value) else value
        case Decimal() if not value.is_finite():
            return _plain(float(value))
        case Decimal() if value == value.to_integral_value():
            return int(value)
        case Decimal() if Decimal(repr(float(value))) == value:
            return float(value)
        case Mapping():
            return {str(key): _plain(item) for key, item in value.items()}
        case list() | tuple():
            return list(map(_plain, value))
        case os.PathLike():
            return os.fspath(value)
        case bytes() | bytearray() | set() | frozenset() | Iterator():
            raise ValueError  # pydantic would guess at an encoding or an order.
    return to_jsonable_python(value)
