"""The rows that `map` is given, and the same kind of table with the answers' columns added."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from sluicegate.model.errors import BadInput


class Frame:
    """The caller's rows. Neither library of frames is imported unless the caller has done so."""

    def __init__(self, rows: Any) -> None:
        self._library = next(
            (
                module
                for name in ("pandas", "polars")
                if (module := sys.modules.get(name)) and isinstance(rows, module.DataFrame)
            ),
            None,
        )
        if self._library:
            self._rows, self.names = rows, [str(name) for name in rows.columns]
        else:
            self._rows = list(rows) if isinstance(rows, Iterable) else [None]
            if not all(isinstance(row, Mapping) for row in self._rows):
                raise BadInput("give the rows as a pandas or Polars DataFrame, or as dicts")
            self.names = list(dict.fromkeys(str(name) for row in self._rows for name in row))
        self.length = len(self._rows)

    def records(self) -> Iterable[Mapping[str, Any]]:
        rows = self._rows
        if self._library is None:
            return rows  # type: ignore[no-any-return]
        if self._library.__name__ == "polars":
            return rows.iter_rows(named=True)  # type: ignore[no-any-return]
        cells = rows.astype(object).where(rows.notna(), None).itertuples(index=False, name=None)
        return (dict(zip(self.names, row, strict=True)) for row in cells)

    def joined(self, names: list[str], values: list[list[Any]]) -> Any:
        rows, library = self._rows, self._library
        if library is None:
            added = (dict(zip(names, each, strict=True)) for each in values)
            return [{**row, **more} for row, more in zip(rows, added, strict=True)]
        columns = {name: [each[n] for each in values] for n, name in enumerate(names)}
        if library.__name__ == "pandas":
            arrays = {name: _for_pandas(library, each) for name, each in columns.items()}
            return library.concat([rows, library.DataFrame(arrays, index=rows.index)], axis=1)
        return rows.with_columns(_for_polars(library, *column) for column in columns.items())


def _for_pandas(pandas: Any, values: list[Any]) -> Any:
    """Left to itself, it would take whole numbers beside a missing one through floats."""
    column = pandas.Series(values, dtype=object)
    if not (whole := [value for value in values if type(value) is int]):
        return column.convert_dtypes().array
    if len(whole) == column.count() and max(map(abs, whole)) < 2**63:
        return pandas.array(values, dtype="Int64")
    return (column if max(map(abs, whole)) > 2**53 else column.convert_dtypes()).array


def _for_polars(polars: Any, name: str, values: list[Any]) -> Any:
    """A column has one type. Mixed values, and dicts, whose shapes may differ, stay Python's."""
    kinds = set(_kinds(values))
    is_mixed = len(kinds) > len(dict(kinds)) or any(kind in (dict, object) for _, kind in kinds)
    return polars.Series(name, values, dtype=polars.Object if is_mixed else None, strict=False)


def _kinds(values: list[Any], depth: int = 0) -> Iterator[tuple[int, type]]:
    """The types at each depth of nested lists. Whole numbers count as floats if those hold them."""
    for value in values:
        if type(value) is int:
            yield depth, float if abs(value) <= 2**53 else int if abs(value) < 2**63 else object
        elif value is not None:
            yield depth, type(value)
        if isinstance(value, list):
            yield from _kinds(value, depth + 1)
