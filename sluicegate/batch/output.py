"""The output file, which joins each row to its outcome, and the files that lie beside it."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sluicegate.batch.plan import Plan
from sluicegate.batch.sheets import MOST_ROWS, Table, write_csv, write_workbook
from sluicegate.batch.state import Stage, State
from sluicegate.batch.texts import save_texts, text_of
from sluicegate.model.errors import BadInput, SluicegateError
from sluicegate.model.records import Status

NOT_STARTED = "NOT_STARTED"
UNFINISHED = "UNFINISHED"
OUTDATED = "OUTDATED"
SKIPPED = "SKIPPED"

_SHOWN_AS: dict[str, str] = {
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
_MOST_DATA_COLUMNS = 200
_NO_OUTCOME: dict[str, Any] = {"job_id": None, "result": None, "error": None, "files": []}
_FORMATS = (".xlsx", ".csv", ".tsv", ".jsonl")


@dataclass
class Tally:
    statuses: Counter[str] = field(default_factory=Counter)
    errors: Counter[str] = field(default_factory=Counter)
    """By their codes, since each row may have a message of its own."""
    first_message: dict[str, str] = field(default_factory=dict)
    download_errors: Counter[str] = field(default_factory=Counter)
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

    def write(self, plan: Plan, state: State, separator: str | None) -> Tally:
        """Replace the file, whole and at once. `separator` is the input's."""
        tally = Tally()
        lines = joined(plan, state, tally)
        draft = self.path.with_name(f".{self.path.name}.part")
        try:
            match self.path.suffix.lower():
                case ".xlsx":
                    write_workbook(draft, _table(plan, state, lines), self._set_aside)
                case ".csv":
                    # A spreadsheet splits a .csv at one of these, as its language has it.
                    write_csv(draft, _table(plan, state, lines), ";" if separator == ";" else ",")
                case ".tsv":
                    write_csv(draft, _table(plan, state, lines), "\t")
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
            tally.texts = save_texts(self.text_dir, plan, state)
        return tally

    def _set_aside(self, text: str) -> str:
        content = text.encode()
        name = f"cell-{hashlib.sha256(content).hexdigest()[:16]}.txt"
        self.files.mkdir(exist_ok=True)
        (self.files / name).write_bytes(content)
        return f"{self.files.name}/{name}"


def joined(plan: Plan, state: State, tally: Tally) -> Iterator[dict[str, Any]]:
    """Each row with its outcome, as a line of JSON Lines has it."""
    for entry, key, outdated in plan.shown():
        stored = state.stored(key)
        status = _SHOWN_AS.get(stored.status, str(stored.status)) if stored else NOT_STARTED
        line: dict[str, Any] = {"input": entry.fields, "status": status, "task_id": None}
        line |= _NO_OUTCOME | {"download_error": None}
        if stored and status != NOT_STARTED:
            line |= stored.outcome | {"task_id": stored.task_id}
            line["download_error"] = stored.download_error
        if status == NOT_STARTED and entry.skipped:
            line |= {"status": SKIPPED, "error": {"code": "skipped", "message": entry.skipped}}
        elif status != Status.SUCCEEDED and outdated and (old := state.stored(outdated)):
            line |= {
                "result": old.outcome["result"],
                "files": old.outcome["files"],
                "outdated": True,
            }
            if status in (NOT_STARTED, UNFINISHED):
                line |= {
                    "status": OUTDATED,
                    "task_id": old.task_id,
                    "job_id": old.outcome["job_id"],
                }
        line["files"] = [path for path in line["files"] if path]
        tally.statuses[line["status"]] += 1
        if (error := line["error"]) and line["status"] != SKIPPED:
            tally.errors[error["code"]] += 1
            tally.first_message.setdefault(error["code"], error["message"])
        if line["download_error"]:
            tally.download_errors[line["download_error"]] += 1
        yield line


class Columns:
    """Those that outcomes add to a table. A name that the table has gets a prefix."""

    def __init__(
        self, taken: Iterable[str], plan: Plan, state: State, *, files: bool = True
    ) -> None:
        lists = dict.fromkeys(map(state.data_fields, plan.shown_keys()))
        fields = dict.fromkeys(name for names in lists for name in json.loads(names))
        self._fields = list(fields)[:_MOST_DATA_COLUMNS]
        self._own = [name for name in _COLUMNS if files or name not in ("files", "download_error")]
        self._own += ["outdated"] if plan.has_outdated else []
        used = {name.casefold() for name in taken}
        own = [_unused(name, used) for name in self._own]
        self.names = [*(_unused(name, used) for name in self._fields), *own]

    def values(self, line: dict[str, Any]) -> list[Any]:
        result, error = line["result"], line["error"] or {}
        data = result.get("data") if isinstance(result, dict) else None
        outcome = line | {
            "text": text_of(result),
            "files": "\n".join(line["files"]) or None,
            "error_code": error.get("code"),
            "error_message": error.get("message"),
        }
        fields = map((data if isinstance(data, dict) else {}).get, self._fields)
        return [*fields, *map(outcome.get, self._own)]


def _unused(name: str, used: set[str]) -> str:
    while name.casefold() in used:
        name = f"output_{name}"
    used.add(name.casefold())
    return name


def _table(plan: Plan, state: State, lines: Iterable[dict[str, Any]]) -> Table:
    added = Columns(plan.fields, plan, state)
    yield [*plan.fields, *added.names]
    for line in lines:
        yield [*map(line["input"].get, plan.fields), *added.values(line)]
