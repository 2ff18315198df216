"""A checked task file, kept on disk: it may be large, a pipe, or edited while its tasks start."""

import pickle
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import IO

from sluicegate.batch.input.taskfile import Entry


class Spool:
    def __init__(self, file: IO[bytes], offsets: list[int]) -> None:
        self._file = file
        self._offsets = offsets

    def __len__(self) -> int:
        return len(self._offsets)

    def __getitem__(self, index: int) -> Entry:
        self._file.seek(self._offsets[index])
        entry: Entry = pickle.load(self._file)
        return entry

    def __iter__(self) -> Iterator[Entry]:
        return (self[index] for index in range(len(self)))


@contextmanager
def spooled(entries: Iterable[Entry]) -> Iterator[Spool]:
    with tempfile.TemporaryFile() as file:
        offsets = []
        for entry in entries:
            offsets.append(file.tell())
            pickle.dump(entry, file)
        yield Spool(file, offsets)
