"""Saving each result's text as a file that is named after its input."""

import hashlib
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from sluicegate.batch.input.taskfile import Entry
from sluicegate.batch.spool import Spool
from sluicegate.batch.state import State, task_key
from sluicegate.handlers.http.jobs import last_segment
from sluicegate.model.errors import SluicegateError
from sluicegate.model.files import files_in

_UNSAFE = re.compile(r'[\x00-\x1f\x7f<>:"/\\|?*]|^\.')
_LONGEST_NAME = 150
"""In bytes, which leaves room for a row's key."""


def text_of(result: Any) -> Any:
    """A result's field `text`, or the result itself if that is text."""
    if isinstance(result, dict):
        return result.get("text")
    return result if isinstance(result, str) else None


def save_texts(folder: Path, rows: Spool, state: State) -> int:
    """Return how many rows have a text. No file is replaced that somebody else wrote or edited."""
    tasks, count = state.tasks(), 0
    current = {key for entry in rows if (key := task_key(entry)) in tasks}
    written = state.texts()
    try:
        for entry in rows:
            key = task_key(entry)
            if not isinstance(text := text_of(state.outcome(key)["result"]), str):
                continue
            count += 1
            for path in (folder.resolve() / name for name in _names(entry, key)):
                owner, digest = written.get(str(path), (None, None))
                if path.exists() and owner == key:
                    break
                # What a changed row had before gives way, unless it has been edited.
                outdated = owner and owner not in current and path.is_file()
                if not path.exists() or (outdated and _digest(path.read_bytes()) == digest):
                    content = text.encode(errors="replace")
                    state.set_text(str(path), key, _digest(content))
                    written[str(path)] = key, _digest(content)
                    path.parent.mkdir(parents=True, exist_ok=True)
                    draft = path.with_name(f".{key}.part")
                    draft.write_bytes(content)
                    draft.replace(path)
                    break
    except OSError as error:
        raise SluicegateError(
            f"cannot write to {folder}: {error.strerror}; the same command writes the texts out"
        ) from None
    return count


def _names(entry: Entry, key: str) -> Iterator[str]:
    """The names to try: `a.txt`, and where that is taken `a.pdf.txt`, and then one with the key."""
    params = entry.task["params"]
    urls = [v for v in params.values() if isinstance(v, str) and v.startswith(("http:", "https:"))]
    if files := files_in(params):
        parts = files[0].path.split("/")
    elif entry.has_id:
        parts = [f"{entry.task['id']}.txt"]
    else:
        parts = [(urls and last_segment(urls[0])) or key]
    cut = (part.encode()[:_LONGEST_NAME].decode(errors="ignore") for part in parts)
    path = PurePosixPath(*(_UNSAFE.sub("_", part) for part in cut))
    stem = str(path).removesuffix(path.suffix)
    yield from (f"{stem}.txt", f"{path}.txt", f"{stem}-{key}.txt")


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
