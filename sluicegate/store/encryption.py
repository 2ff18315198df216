"""The codec that `encryption_keys_env` turns on: Fernet, from the `cryptography` package."""

import base64
import hashlib
from collections.abc import Sequence
from typing import TYPE_CHECKING

from temporalio.api.common.v1 import Payload
from temporalio.converter import PayloadCodec

from sluicegate.model.errors import ConfigError

if TYPE_CHECKING:
    from cryptography.fernet import Fernet

PLAIN = "none"
"""In place of the first key, it writes plain text while the other keys still decrypt."""

_ENCODING = b"binary/fernet"
_KEY_ID = "encryption-key-id"


class Encryption(PayloadCodec):
    """The first key encrypts and all decrypt. What was stored as plain text stays readable."""

    def __init__(self, keys: str, variable: str) -> None:
        """`keys` are separated by commas. `variable` is where they came from, for messages."""
        fernet = _fernet()
        self._variable = variable
        self._keys: dict[str, Fernet] = {}
        given = [key.strip() for key in keys.split(",")]
        for number, key in enumerate(given, 1):
            if key == PLAIN and number == 1 and len(given) > 1:
                continue
            try:
                self._keys[key_id(key)] = fernet(key)
            except ValueError:
                raise ConfigError(
                    f"entry {number} of {variable} is not a key; `sluicegate keygen` prints one, "
                    "and commas separate several"
                ) from None
        self.writes = PLAIN if given[0] == PLAIN else key_id(given[0])
        self.reads = frozenset(self._keys)

    async def encode(self, payloads: Sequence[Payload]) -> list[Payload]:
        if self.writes == PLAIN:
            return list(payloads)
        metadata = {"encoding": _ENCODING, _KEY_ID: self.writes.encode()}
        tokens = (self._keys[self.writes].encrypt(each.SerializeToString()) for each in payloads)
        # A token is base64. As such, the largest payloads would pass Temporal's limit.
        return [Payload(metadata=metadata, data=base64.urlsafe_b64decode(t)) for t in tokens]

    async def decode(self, payloads: Sequence[Payload]) -> list[Payload]:
        return [
            self._decrypt(each) if each.metadata.get("encoding") == _ENCODING else each
            for each in payloads
        ]

    def _decrypt(self, payload: Payload) -> Payload:
        from cryptography.fernet import InvalidToken

        id = stored_key_id(payload) or ""
        if id not in self._keys:
            raise ConfigError(
                f"this deployment has data that key {id} encrypted, and {self._variable} has "
                f"only {', '.join(self._keys)}; add that key to it"
            )
        try:
            return Payload.FromString(
                self._keys[id].decrypt(base64.urlsafe_b64encode(payload.data))
            )
        except InvalidToken:
            raise ConfigError(f"data that key {id} encrypted has been altered") from None


def new_key() -> str:
    return _fernet().generate_key().decode()


def stored_key_id(payload: Payload) -> str | None:
    """The id of the key that a payload is encrypted with. None unless this codec wrote it."""
    if payload.metadata.get("encoding") != _ENCODING:
        return None
    return payload.metadata.get(_KEY_ID, b"").decode(errors="replace")[:20]


def key_id(key: str) -> str:
    """Names a key in payloads and messages without giving it away."""
    return hashlib.sha256(base64.urlsafe_b64decode(key)).hexdigest()[:8]


def _fernet() -> "type[Fernet]":
    try:
        from cryptography.fernet import Fernet
    except ImportError:
        raise ConfigError(
            "encryption needs an extra package: pip install 'sluicegate[encryption]'"
        ) from None
    return Fernet
