"""API keys: read from the environment, and kept out of all that is stored or logged."""

import json
import os
import re
from collections import deque
from collections.abc import Iterable
from itertools import chain
from urllib.parse import quote, quote_plus

from sluicegate.model.errors import ConfigError

_SHORTEST = 8
"""Replacing anything shorter would damage ordinary text."""
_URL_QUERY = re.compile(r"(https?://[^\s?'\"]+)\?[^\s'\"]+")
_CALLBACK_TOKEN = re.compile(r"(callbacks(?:\\*/|%(?:25)?2F|&#(?:x2F|47);))[\w-]{30,}", re.I)
_LONGEST_MESSAGE = 2000
_ISSUED_KEYS_KEPT = 16


class Credentials:
    def __init__(self, variables: Iterable[str | None] = ()) -> None:
        self._keys: dict[str, str] = {}
        self._issued: dict[object, deque[str]] = {}
        self._forms: list[bytes] = []
        self.add(variables)

    def learn(self, source: object, key: str) -> None:
        """Scrub a key that was issued at run time, as well as the last few from its source."""
        issued = self._issued.setdefault(source, deque(maxlen=_ISSUED_KEYS_KEPT))
        if key not in issued:
            issued.append(key)
            self._forms = _encoded_forms(chain(self._keys.values(), *self._issued.values()))

    def add(self, variables: Iterable[str | None]) -> None:
        """Read keys from these variables of the environment."""
        self._keys |= {name: os.environ.get(name, "").strip() for name in variables if name}
        self._forms = _encoded_forms(chain(self._keys.values(), *self._issued.values()))

    def check(self) -> None:
        if missing := sorted(name for name, key in self._keys.items() if not key):
            raise ConfigError(f"api_key_env names {', '.join(missing)}, which is not set")
        for name, key in self._keys.items():
            if not (key.isascii() and key.isprintable()):
                raise ConfigError(f"{name} holds characters that cannot be part of an API key")

    def key(self, variable: str | None) -> str | None:
        return self._keys[variable] if variable else None

    def scrub(self, data: bytes) -> bytes:
        for form in self._forms:
            data = data.replace(form, b"[redacted]")
        return data

    def scrub_message(self, message: object) -> str:
        """Also drops the secrets in URLs: a signed one's query, and a callback's token."""
        text = self.scrub(str(message).encode(errors="replace")).decode()
        text = _CALLBACK_TOKEN.sub(r"\1[redacted]", text)
        return _URL_QUERY.sub(r"\1?[redacted]", text[:_LONGEST_MESSAGE])


def _forms(key: str) -> set[str]:
    return {key, quote(key, safe=""), quote_plus(key), json.dumps(key)[1:-1]}


def _encoded_forms(keys: Iterable[str]) -> list[bytes]:
    forms = {form for key in keys if len(key) >= _SHORTEST for form in _forms(key)}
    return [form.encode() for form in sorted(forms, key=len, reverse=True)]


def redact(text: str, key: str | None) -> str:
    """Take one key out of a text that is about to be shortened."""
    for form in _forms(key) if key and len(key) >= _SHORTEST else ():
        text = text.replace(form, "[redacted]")
    return text


def mask(text: str, key: str | None, label: str = "api key") -> str:
    """Put a marker in place of the key, in something that later calls need, such as a poll URL."""
    for marker, form in _markers(key, label):
        text = text.replace(form, marker)
    return text


def unmask(text: str, key: str | None, label: str = "api key") -> str:
    for marker, form in _markers(key, label):
        text = text.replace(marker, form)
    return text


def _markers(key: str | None, label: str) -> list[tuple[str, str]]:
    if key is None or len(key) < _SHORTEST:
        return []
    return [(f"[{label}]", key), (f"[quoted {label}]", quote(key, safe=""))]
