"""A checked task file, kept on disk: it may be large, a pipe, or edited while its tasks start."""

import pickle
import tempfile
from array import array
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from decimal import Decimal
from typing import IO

from sluicegate.batch.input.taskfile import Entry


class Spool:
    def __init__(self, file: IO[bytes], offsets: Sequence[int]) -> None:
        self._file = file
        self._offsets = offsets

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, index: int) -> Entry:
        self._file.seek(start := self._offsets[index])
        fields, task, has_id, content, amounts, skipped = pickle.loads(
            self._file.read(self._offsets[index + 1] - start)
        )
        estimate = {unit: Decimal(amount) for unit, amount in amounts.items()}
        return Entry(fields, task, has_id, content, estimate, skipped)

    def __iter__(self) -> Iterator[Entry]:
        return (self[index] for index in range(len(self)))


@contextmanager
def spooled(entries: Iterable[Entry]) -> Iterator[Spool]:
    with tempfile.TemporaryFile(buffering=2**16) as file:
        offsets = array("q", [0])
        for *plain, estimate, skipped in entries:
            # Pickling one Decimal takes longer than all the rest.
            plain += {unit: str(amount) for unit, amount in estimate.items()}, skipped
            offsets.append(offsets[-1] + file.write(pickle.dumps(plain)))
        yield Spool(file, offsets)
