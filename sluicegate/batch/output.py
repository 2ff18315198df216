"""The output file, which joins each row to its outcome, and the files that lie beside it."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sluicegate.batch.sheets import MOST_ROWS, Table, write_csv, write_workbook
from sluicegate.batch.spool import Spool
from sluicegate.batch.state import Stage, State, task_key
from sluicegate.batch.texts import save_texts, text_of
from sluicegate.handlers.http.templates import as_text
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
_FORMATS = (".xlsx", ".csv", ".tsv", ".jsonl")


@dataclass
class Tally:
    statuses: Counter[str]
    download_errors: Counter[str]
    texts: int = 0
    """The rows whose text is in a file of the text folder."""


@dataclass(frozen=True)
class Output:
    path: Path
    text_dir: Path | None = None

    @property
    def state(self) -> Path:
        """Named without the output's extension, so that asking for the other format is free."""
        return self.path.with_suffix(".batch")

    @property
    def files(self) -> Path:
        return self.path.with_suffix(".files")

    @property
    def own_paths(self) -> list[Path]:
        """All that the batch may write, in any of its formats."""
        beside = (*_FORMATS, ".batch", ".batch-wal", ".batch-journal", ".files")
        folders = [self.text_dir] if self.text_dir else []
        return [self.path, *map(self.path.with_suffix, beside), *folders]

    def check(self, source: Path) -> None:
        """Refuse a path whose writing would fail, or would destroy something."""
        if self.path.suffix.lower() not in _FORMATS:
            raise BadInput(f"--out: {self.path} must end in .xlsx, .csv, .tsv or .jsonl")
        if self.text_dir and self.text_dir.exists() and not self.text_dir.is_dir():
            raise BadInput(f"--text-dir: {self.text_dir} is not a folder")
        if (
            self.text_dir
            and source.resolve().is_relative_to(self.text_dir.resolve())
            and source.is_dir()
        ):
            raise BadInput(
                "--text-dir: the next run would take the texts for input; choose another"
            )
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

    def check_room(self, rows: int) -> None:
        if self.path.suffix.lower() == ".xlsx" and rows > MOST_ROWS:
            raise BadInput(f"--out: a sheet holds at most {MOST_ROWS:,} rows; write .csv or .jsonl")

    def write(self, rows: Spool, state: State, separator: str | None) -> Tally:
        """Replace the file, whole and at once. `separator` is the input's."""
        tally = Tally(Counter(), Counter())
        lines = _joined(rows, state, tally)
        draft = self.path.with_name(f".{self.path.name}.part")
        try:
            match self.path.suffix.lower():
                case ".xlsx":
                    write_workbook(draft, _table(rows, lines), self._set_aside)
                case ".csv":
                    write_csv(draft, _table(rows, lines), separator or ",")
                case ".tsv":
                    write_csv(draft, _table(rows, lines), "\t")
                case _:
                    with draft.open(
                        "w", encoding="utf-8", errors="backslashreplace", newline=""
                    ) as file:
                        file.writelines(
                            json.dumps(line, ensure_ascii=False) + "\n" for line in lines
                        )
            draft.replace(self.path)
        except OSError as error:
            raise SluicegateError(
                f"cannot write {self.path}: {error.strerror}. The outcomes are kept in"
                f" {self.state}, and the same command writes them out"
            ) from None
        finally:
            with suppress(OSError):
                draft.unlink()  # what a failed write has left
        if self.text_dir:
            tally.texts = save_texts(self.text_dir, rows, state)
        return tally

    def _set_aside(self, text: str) -> str:
        content = text.encode()
        name = f"cell-{hashlib.sha256(content).hexdigest()[:16]}.txt"
        self.files.mkdir(exist_ok=True)
        (self.files / name).write_bytes(content)
        return f"{self.files.name}/{name}"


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


def _table(rows: Spool, lines: Iterable[dict[str, Any]]) -> Table:
    names = list(dict.fromkeys(name for entry in rows for name in entry.fields))
    header = list(names)
    for column in _COLUMNS:
        while column in map(str.casefold, header):
            column = f"output_{column}"
        header.append(column)
    yield header
    for line in lines:
        result, error = line["result"], line["error"] or {}
        outcome = line | {
            "text": text_of(result),
            "files": "\n".join(line["files"]),
            "error_code": error.get("code"),
            "error_message": error.get("message"),
        }
        values = (*map(line["input"].get, names), *map(outcome.get, _COLUMNS))
        yield ["" if value is None else as_text(value) for value in values]
