"""Saving each result's text as a file that is named after its input."""

import hashlib
import re
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote

from sluicegate.batch.input.taskfile import Entry
from sluicegate.batch.plan import Plan
from sluicegate.batch.state import SavedText, State
from sluicegate.model.errors import SluicegateError
from sluicegate.model.files import files_in

_UNSAFE = re.compile(r'[\x00-\x1f\x7f<>:"/\\|?*]|^\.')
_URL_END = re.compile(r"https?://[^?#]*/([^/?#]+)")
_LONGEST_NAME = 150
"""In bytes, which leaves room for a row's key."""


def text_of(result: Any) -> Any:
    """A result's field `text`, or the result itself if that is text."""
    if isinstance(result, dict):
        return result.get("text")
    return result if isinstance(result, str) else None


def save_texts(folder: Path, plan: Plan, state: State) -> int:
    """Return how many rows have a text. No file is replaced that somebody else wrote or edited."""
    saved, count, root = state.texts(), 0, folder.resolve()

    def name_now(key: str) -> str | None:
        step = plan.step(key)
        return str(_input_name(plan.spool[step.place], key)) if step else None

    def save(key: str, source: PurePosixPath, content: bytes) -> None:
        stem = str(source).removesuffix(source.suffix)
        for name in (f"{stem}.txt", f"{source}.txt", f"{stem}-{key}.txt"):
            path = root / name
            if path.exists():
                if (old := saved.get(str(path))) and old.key == key:
                    return
                # Only what the row had before it changed, or was renumbered, gives way.
                outdated = old and old.input == str(source) != name_now(old.key)
                if not (old and outdated and _digest(path.read_bytes()) == old.sha256):
                    continue
                path.unlink()  # First, or after a failure it would pass for the new text.
            saved[str(path)] = SavedText(key, str(source), _digest(content))
            state.set_text(str(path), saved[str(path)])
            path.parent.mkdir(parents=True, exist_ok=True)
            (draft := path.with_name(f".{key}.part")).write_bytes(content)
            draft.replace(path)
            return

    def remove_misnamed() -> None:
        """A text that is left under a renumbered row's old name would pass for another row's."""
        keys = {str(_input_name(entry, key)): key for entry, key, _ in plan.shown()}
        for name, old in saved.items():
            path, is_taken = Path(name), keys.get(old.input, old.key) != old.key
            moved = is_taken and name_now(old.key) not in (None, old.input)
            is_ours = moved and path.is_relative_to(root) and path.exists()
            if is_ours and _digest(path.read_bytes()) == old.sha256:
                path.unlink()

    try:
        if saved:
            remove_misnamed()
        for entry, key, _ in plan.shown():
            if not (stored := state.stored(key)):
                continue
            outcome = stored.outcome
            # A file would not show that a failed row's text is cut off.
            if not outcome["error"] and isinstance(text := text_of(outcome["result"]), str):
                save(key, _input_name(entry, key), text.encode(errors="replace"))
                count += 1
    except OSError as error:
        raise SluicegateError(
            f"cannot write to {folder}: {error.strerror}; the same command writes the texts out"
        ) from None
    return count


def _input_name(entry: Entry, key: str) -> PurePosixPath:
    """The row's local file, or else its id, or the end of its URL, as a path that stays put."""
    params = entry.task["params"]
    ends = (_URL_END.match(value) for value in params.values() if isinstance(value, str))
    if files := files_in(params):
        parts = files[0].path.split("/")
    elif entry.has_id:
        parts = [f"{entry.task['id']}.row"]  # so that no part of the id passes for an extension
    else:
        parts = [next((unquote(end[1]) for end in ends if end), key)]
    cut = (part.encode()[:_LONGEST_NAME].decode(errors="ignore") for part in parts)
    return PurePosixPath(*(_UNSAFE.sub("_", part) for part in cut))


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
