"""The addresses that providers call back to.

An address holds its task's id and a mark of one purchase, signed with the deployment's secret. So
any process can check one without asking Temporal, and a forged one costs Temporal nothing. The
first worker makes the secret up and keeps it in a page, so nobody has to hand it round.
"""

import base64
import hashlib
import hmac
import secrets
from contextlib import suppress
from typing import NamedTuple

from temporalio.client import WorkflowExecution
from temporalio.common import WorkflowIDConflictPolicy
from temporalio.exceptions import WorkflowAlreadyStartedError

from sluicegate.store.deployment import Deployment
from sluicegate.store.job_record import MARK_BYTES, Call
from sluicegate.store.missing import describe

_SECRET_PAGE = "callback-secret"
_SIGNATURE_BYTES = 16


class Address(NamedTuple):
    task_id: str
    mark: str
    """The `Call.mark` of the submit that was given this address."""


def callback_url(public_url: str, secret: bytes, call: Call) -> str:
    return f"{public_url}/callbacks/{make_token(secret, call)}"


def make_token(secret: bytes, call: Call) -> str:
    plain = bytes.fromhex(call.mark) + call.task_id.encode()
    signature = _sign(secret, plain)
    token = base64.urlsafe_b64encode(signature + _veil(secret, signature, plain))
    return token.decode().rstrip("=")


def read_token(secret: bytes, token: str) -> Address | None:
    """None unless `make_token` has made it."""
    with suppress(ValueError):
        data = base64.b64decode(token + "=" * (-len(token) % 4), "-_", validate=True)
        signature = data[:_SIGNATURE_BYTES]
        plain = _veil(secret, signature, data[_SIGNATURE_BYTES:])
        if hmac.compare_digest(signature, _sign(secret, plain)):
            return Address(plain[MARK_BYTES:].decode(), plain[:MARK_BYTES].hex())
    return None


async def read_secret(deployment: Deployment) -> bytes | None:
    return await _secret_in(deployment, await describe(deployment.page(_SECRET_PAGE)))


async def ensure_secret(deployment: Deployment) -> bytes:
    while (secret := await read_secret(deployment)) is None:
        with suppress(WorkflowAlreadyStartedError):
            await _write_secret(deployment, secrets.token_bytes(32), WorkflowIDConflictPolicy.FAIL)
    return secret


async def store_secret_again(deployment: Deployment, older_than: float) -> None:
    """Move the same secret to a new page, which has today's encryption key."""
    run = await describe(deployment.page(_SECRET_PAGE))
    if (
        run
        and run.start_time.timestamp() < older_than
        and (secret := await _secret_in(deployment, run))
    ):
        await _write_secret(deployment, secret, WorkflowIDConflictPolicy.TERMINATE_EXISTING)


async def _secret_in(deployment: Deployment, run: WorkflowExecution | None) -> bytes | None:
    if run is None or run.close_time:
        return None
    secret: bytes = (await deployment.input(deployment.page(_SECRET_PAGE)))[0]
    return secret


async def _write_secret(
    deployment: Deployment, secret: bytes, conflict: WorkflowIDConflictPolicy
) -> None:
    id = deployment.names.page(_SECRET_PAGE)
    summary = "Keeps the secret that signs the addresses of callbacks"
    await deployment.start_page(id, summary, secret, keep=True, id_conflict_policy=conflict)


def _sign(secret: bytes, plain: bytes) -> bytes:
    return hmac.digest(secret, plain, "sha256")[:_SIGNATURE_BYTES]


def _veil(secret: bytes, signature: bytes, data: bytes) -> bytes:
    """Hide the task's id, which may name a customer, from the provider. Twice undoes it."""
    stream = hashlib.shake_256(secret + signature).digest(len(data))
    return bytes(a ^ b for a, b in zip(data, stream, strict=True))
