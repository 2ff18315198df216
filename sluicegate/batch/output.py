"""The output file, which joins each row to its outcome, and the files that lie beside it."""

import csv
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from sluicegate.batch.spool import Spool
from sluicegate.batch.state import Stage, State, task_key
from sluicegate.model.errors import BadInput, SluicegateError

NOT_STARTED = "NOT_STARTED"
UNFINISHED = "UNFINISHED"

_SHOWN_AS = {
    None: NOT_STARTED,
    Stage.WITHDRAWN: NOT_STARTED,
    Stage.STARTING: UNFINISHED,
    Stage.STARTED: UNFINISHED,
}
_COLUMNS = (
    "status",
    "text",
    "files",
    "result",
    "error_code",
    "error_message",
    "download_error",
    "task_id",
    "job_id",
)
_FORMULA = re.compile(r"[\t\r\n]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_NUMBER = re.compile(r"[+-]?[0-9]+([.,][0-9]+)?")


@dataclass
class Tally:
    statuses: Counter[str]
    download_errors: Counter[str]


@dataclass(frozen=True)
class Output:
    path: Path

    @property
    def state(self) -> Path:
        """Named without the output's extension, so that asking for the other format is free."""
        return self.path.with_suffix(".batch")

    @property
    def files(self) -> Path:
        return self.path.with_suffix(".files")

    def check(self, source: Path) -> None:
        """Refuse a path whose writing would fail, or would destroy something."""
        if self.path.suffix.lower() not in (".csv", ".jsonl"):
            raise BadInput(f"--out: {self.path} must end in .csv or .jsonl")
        if not self.path.parent.is_dir():
            raise BadInput(f"--out: there is no directory {self.path.parent}")
        if not self.path.exists():
            return
        if not self.path.is_file():
            raise BadInput(f"--out: {self.path} is not a regular file")
        if source.exists() and self.path.samefile(source):
            raise BadInput(f"--out: {self.path} is the task file itself; choose another name")
        if not self.state.exists() and self.path.stat().st_size:
            raise BadInput(
                f"--out: {self.path} exists, but there is no {self.state.name} beside it to carry"
                " on from; choose another name, or delete it to pay for every row"
            )

    def write(self, rows: Spool, state: State) -> Tally:
        """Replace the file, whole and at once."""
        tally = Tally(Counter(), Counter())
        lines = _joined(rows, state, tally)
        as_csv = self.path.suffix.lower() == ".csv"
        # Excel takes a file for UTF-8 only if it has a byte-order mark.
        encoding = "utf-8-sig" if as_csv else "utf-8"
        draft = self.path.with_name(f".{self.path.name}.part")
        try:
            with draft.open("w", encoding=encoding, errors="backslashreplace", newline="") as file:
                if as_csv:
                    _write_csv(file, rows, lines)
                else:
                    file.writelines(json.dumps(line, ensure_ascii=False) + "\n" for line in lines)
            draft.replace(self.path)
        except OSError as error:
            raise SluicegateError(
                f"cannot write {self.path}: {error.strerror}. The outcomes are kept in"
                f" {self.state}, and the same command writes them out"
            ) from None
        return tally


def _joined(rows: Spool, state: State, tally: Tally) -> Iterator[dict[str, Any]]:
    tasks = state.tasks()
    for entry in rows:
        key = task_key(entry)
        task = tasks.get(key)
        stored = task.status if task else None
        status = _SHOWN_AS.get(stored, str(stored))  # type: ignore[arg-type]
        tally.statuses[status] += 1
        if download_error := task and task.download_error:
            tally.download_errors[download_error] += 1
        outcome = state.outcome(key)
        yield {
            "input": entry.fields,
            "status": status,
            "task_id": None if status == NOT_STARTED else state.task_id(key),
            **outcome,
            "files": [path for path in outcome["files"] if path],
            "download_error": download_error,
        }


def _write_csv(file: IO[str], rows: Spool, lines: Iterable[dict[str, Any]]) -> None:
    names = list(dict.fromkeys(name for entry in rows for name in entry.fields))
    header = list(names)
    for column in _COLUMNS:
        while column in map(str.casefold, header):
            column = f"output_{column}"
        header.append(column)
    writer = csv.writer(file)
    writer.writerow(map(_cell, header))
    for line in lines:
        result, error = line["result"], line["error"] or {}
        outcome = line | {
            "text": result.get("text") if isinstance(result, dict) else None,
            "files": "\n".join(line["files"]),
            "error_code": error.get("code"),
            "error_message": error.get("message"),
        }
        values = (*map(line["input"].get, names), *map(outcome.get, _COLUMNS))
        writer.writerow(map(_cell, values))


def _cell(value: Any) -> str:
    if value is None:
        return ""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text
