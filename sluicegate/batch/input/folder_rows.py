"""A folder's files as rows, each with one field, `file`."""

import os
import re
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from sluicegate.batch.input.rows import Row
from sluicegate.model.errors import BadInput

FIELD = "file"

_CLUTTER = re.compile(r"\..*|~\$.*|thumbs\.db|desktop\.ini|__macosx", re.IGNORECASE | re.DOTALL)


def folder_rows(
    folder: Path, pattern: str, leave_out: Collection[Path], warn: Callable[[str], None]
) -> Iterator[Row]:
    """`leave_out` is what the command itself writes, which its next run must not pay for."""
    if not folder.is_dir():
        raise BadInput("there is no such folder")
    folder, own = folder.resolve(), {path.resolve() for path in leave_out}
    try:
        found = [path.relative_to(folder) for path in folder.glob(_in_any_case(pattern))]
    except (ValueError, NotImplementedError, IndexError):
        raise BadInput(f"--glob {pattern!r}: write a pattern such as '**/*.pdf'") from None
    kept = [
        path
        for path in sorted(found)
        if not any(map(_CLUTTER.fullmatch, path.parts))
        and own.isdisjoint([folder / path, *(folder / path).parents])
    ]
    files = [path for path in kept if not (folder / path).is_dir()]
    if len(files) < len(kept) and "/" not in pattern:
        warn(f"Leaving out the folders in {folder.name}; --glob '**/{pattern}' takes their files.")
    if not files:
        raise BadInput(f"no file matches {pattern!r}")
    for path in files:
        name = os.fsencode(path.as_posix()).decode(errors="replace")
        if name != path.as_posix():
            raise BadInput(f"the name {name!r} is not UTF-8; rename the file")
        yield Row(name, {FIELD: name})


def _in_any_case(pattern: str) -> str:
    """Scanners write both .pdf and .PDF."""

    def either(match: re.Match[str]) -> str:
        return f"[{match[1].lower()}{match[1].upper()}]" if match[1] else match[0]

    return re.sub(r"\[[^\]]*\]|([A-Za-z])", either, pattern)
