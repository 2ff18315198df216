"""The calls that a bundle carries, and their answers.

Both are JSON Lines. A bundle of direct calls keeps them packed in its history. One for a vendor's
batch API keeps them in two files of the deployment's storage, since they may be large.
"""

import os
import zlib
from base64 import b64decode, b64encode
from collections.abc import Iterable, Iterator
from pathlib import Path
from tempfile import mkstemp
from typing import Any, NamedTuple

from pydantic import BaseModel, TypeAdapter

from sluicegate.admission.messages import Outcome
from sluicegate.model.usage import Amount
from sluicegate.store.blobs import read_result
from sluicegate.store.deployment import Deployment
from sluicegate.store.job_record import Answers, Ending


class BundledCall(NamedTuple):
    id: str
    """What the handler sees as its task's id."""
    idempotency_key: str
    params: Any
    estimate: dict[str, Amount]
    is_resend: bool = False
    """Its estimate was counted when it was first sent, and the provider will not bill it again."""


class Answer(BaseModel):
    """What became of one call. A call that has none may have been sent, and may be billed."""

    call: int
    """Its place in the bundle."""
    outcome: Outcome = Outcome.UNUSED
    ending: Ending | None = None
    """Set if sending the call again would not help. Otherwise `outcome` says what went wrong."""
    reason: str = ""
    retry_after: float | None = None
    usage: dict[str, Amount] = {}
    """What the call counts for."""

    def line(self) -> bytes:
        return self.model_dump_json(exclude_defaults=True).encode()


CALL = TypeAdapter(BundledCall)


class BatchFiles(NamedTuple):
    """Those of one bundle for a batch API. The second appears whole, once its batch has ended."""

    calls: Path
    answers: Path

    @classmethod
    def named(cls, storage: Path, name: str) -> "BatchFiles":
        return cls(storage / f"{name}.calls", storage / f"{name}.answers")

    def read_answers(self) -> Iterator[Answer]:
        with self.answers.open("rb") as lines:
            yield from map(Answer.model_validate_json, lines)


def write_whole(path: Path, lines: Iterable[bytes]) -> None:
    """The file appears whole or not at all, also after a power cut. Only its owner can read it."""
    descriptor, name = mkstemp(".part", f"{path.name}.", path.parent)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.writelines(line + b"\n" for line in lines)
            file.flush()
            os.fsync(descriptor)
        Path(name).replace(path)
    finally:
        Path(name).unlink(missing_ok=True)
    for left in path.parent.glob(f"{path.name}.*.part"):  # A worker was killed as it wrote.
        left.unlink(missing_ok=True)
    if os.name == "posix":
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def pack(lines: Iterable[bytes]) -> str:
    return b64encode(zlib.compress(b"\n".join(lines), 3)).decode()


def unpack_calls(packed: str) -> list[BundledCall]:
    return list(map(CALL.validate_json, _lines(packed)))


async def read_answers(deployment: Deployment, answers: Answers) -> list[Answer]:
    pieces = [piece for pages in answers.pages for piece in await read_result(deployment, pages)]
    lines = (line for piece in (*pieces, *answers.pieces) for line in _lines(piece))
    found = list(map(Answer.model_validate_json, lines))
    for answer in found:
        if (ending := answer.ending) and ending.result_pages:
            ending.result = await read_result(deployment, ending.result_pages)
    return found


def _lines(packed: str) -> list[bytes]:
    return zlib.decompress(b64decode(packed)).split(b"\n")
