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
"""A shorter key may be an ordinary word, so it is not looked for in parameters and results."""
_WORD_START = r"(?:(?<!\w)|(?<=%[0-9A-F]{2})|(?<=\\[nrt]))"
"""Also after an escaped space or line break."""
_URL_QUERY = re.compile(r"(https?://[^\s?'\"]+)\?[^\s'\"]+")
_CALLBACK_TOKEN = re.compile(r"(callbacks(?:\\*/|%(?:25)?2F|&#(?:x2F|47);))[\w-]{30,}", re.I)
_LONGEST_MESSAGE = 2000
_ISSUED_KEYS_KEPT = 16


class Credentials:
    def __init__(self, variables: Iterable[str | None] = ()) -> None:
        self._keys: dict[str, str] = {}
        self._issued: dict[object, deque[str]] = {}
        self.add(variables)

    def learn(self, source: object, key: str) -> None:
        """Scrub a key that was issued at run time, as well as the last few from its source."""
        issued = self._issued.setdefault(source, deque(maxlen=_ISSUED_KEYS_KEPT))
        if key not in issued:
            issued.append(key)
            self._index()

    def add(self, variables: Iterable[str | None]) -> None:
        """Read keys from these variables of the environment."""
        self._keys |= {name: os.environ.get(name, "").strip() for name in variables if name}
        self._index()

    def _index(self) -> None:
        keys = set(chain(self._keys.values(), *self._issued.values()))
        forms = {form for key in keys if len(key) >= _SHORTEST for form in _forms(key)}
        self._forms = [form.encode() for form in sorted(forms, key=len, reverse=True)]
        self._short = [key for key in keys if len(key) < _SHORTEST]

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

    def scrub_text(self, text: str) -> str:
        """For text that is only read by people, and so may lose a short key too."""
        text = self.scrub(text.encode(errors="replace")).decode()
        for key in self._short:
            text = redact(text, key)
        return text

    def scrub_message(self, message: object) -> str:
        """Also drops the secrets in URLs: a signed one's query, and a callback's token."""
        text = _CALLBACK_TOKEN.sub(r"\1[redacted]", self.scrub_text(str(message)))
        return _URL_QUERY.sub(r"\1?[redacted]", text[:_LONGEST_MESSAGE])


def _forms(key: str) -> set[str]:
    return {key, quote(key, safe=""), quote_plus(key), json.dumps(key)[1:-1]}


def redact(text: str, key: str | None) -> str:
    """Take one key out of a message. A short one goes only where it is a word of its own."""
    for form in _forms(key) if key else ():
        if len(form) >= _SHORTEST:
            text = text.replace(form, "[redacted]")
        elif form in text:
            text = re.sub(rf"{_WORD_START}{re.escape(form)}(?!\w)", "[redacted]", text)
    return text


def mask(text: str, key: str | None, label: str = "api key") -> str:
    """Put a marker in place of the key, in something that later calls need, such as a poll URL.

    A short key goes only where it is the value of a query field, since it may be part of any id.
    """
    for marker, form in _markers(key, label):
        pattern = re.escape(form) if len(form) >= _SHORTEST else rf"(?<==){re.escape(form)}(?!\w)"
        text = re.sub(pattern, marker, text)
    return text


def unmask(text: str, key: str | None, label: str = "api key") -> str:
    for marker, form in _markers(key, label):
        text = text.replace(marker, form)
    return text


def _markers(key: str | None, label: str) -> list[tuple[str, str]]:
    return [(f"[{label}]", key), (f"[quoted {label}]", quote(key, safe=""))] if key else []
