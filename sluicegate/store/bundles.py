"""The calls that a bundle carries, and their answers.

Both are JSON Lines. A bundle of direct calls keeps them packed in its history. One for a vendor's
batch API keeps them in two files of the deployment's storage, since they may be large.
"""

import asyncio
import zlib
from base64 import b64decode, b64encode
from collections.abc import Iterable
from typing import Any, NamedTuple

from pydantic import BaseModel, TypeAdapter

from sluicegate.admission.messages import Outcome
from sluicegate.model.usage import Amount
from sluicegate.store.blobs import read_result
from sluicegate.store.deployment import Deployment
from sluicegate.store.job_record import Answers, Ending
from sluicegate.store.storage import Storage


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
    """The keys of those of one bundle for a batch API."""

    folder: str
    calls: str
    unsent: str
    """The answers of the calls that were left out of the upload, if there are any."""
    answers: str
    """It appears once the batch has ended."""

    @classmethod
    def named(cls, name: str) -> "BatchFiles":
        folder = f"batches/{name}"
        return cls(folder, f"{folder}/calls", f"{folder}/unsent", f"{folder}/answers")

    async def read_answers(self, storage: Storage) -> list[Answer]:
        with await storage.copy(self.answers) as lines:
            return await asyncio.to_thread(list, map(Answer.model_validate_json, lines))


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
