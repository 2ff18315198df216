"""Whose fault a refusal is, by its words: the request's, the key's or the provider's.

Servers disagree on statuses. A bad key may be a 400, a flagged prompt a 403, and a request that
no minute has room for a 429. Their words agree far better.
"""

import re
from collections.abc import Iterator
from enum import Enum, auto

_VERDICT_FIELDS = ("error", "errors", "detail", "details", "message", "code", "type", "reason")
"""Other fields, such as `input`, may repeat the request."""
_DEEPEST = 6
_MOST_ITEMS = 10
_LONGEST_TEXT = 2000


class Blame(Enum):
    CONTENT = auto()
    """A filter refuses what the request says."""
    REQUEST = auto()
    KEY = auto()
    LOAD = auto()


_PHRASES = {
    Blame.CONTENT: (
        r"content (filter|policy|management policy)|requires moderation|(input|prompt) was flagged"
    ),
    Blame.REQUEST: (
        r"request too large|context length exceeded|(prompt|input) is too long"
        r"|(maximum|exceeds the( available)?) context (length|size|window)"
        r"|(not have|no) access to (the )?model|model not found"
    ),
    Blame.KEY: (
        r"(invalid|incorrect|expired) (x )?api key|(a )?valid api key"
        r"|api key (is |has )?(been )?(invalid|not valid|expired|revoked|disabled)"
        r"|insufficient (quota|balance|credits?|funds)|balance is (negative|too low)"
        r"|(not( have)? enough|out of|all available) credits|spend(ing)? limit (exceeded|reached)"
        r"|(account|organization) (is|has been) (suspended|deactivated|disabled|restricted)"
    ),
    Blame.LOAD: (
        r"overloaded|(server|service|model) (is )?(too )?busy|(at|over) capacity|capacity exceeded"
        r"|too many (concurrent )?requests|rate limit (exceeded|reached)|slow down"
    ),
}
"""The first that matches decides, since "request too large" comes with "rate limit exceeded"."""
_PATTERNS = {blame: re.compile(rf"\b(?:{phrases})\b") for blame, phrases in _PHRASES.items()}


def blame(body: object, asked: str) -> Blame | None:
    """Judge the body of an error. None if its words do not say.

    A phrase that is in `asked`, the task's own parameters, may be an echo. It counts for nothing,
    or one task could stop an account.
    """
    said, asked = _plain(". ".join(_verdicts(body, _DEEPEST))), _plain(asked)
    for culprit, pattern in _PATTERNS.items():
        if any(match[0] not in asked for match in pattern.finditer(said)):
            return culprit
    return None


def _verdicts(value: object, depth: int) -> Iterator[str]:
    if isinstance(value, str):
        yield value[:_LONGEST_TEXT]
    elif depth and isinstance(value, list):
        for item in value[:_MOST_ITEMS]:
            yield from _verdicts(item, depth - 1)
    elif depth and isinstance(value, dict):
        for name in _VERDICT_FIELDS:
            yield from _verdicts(value.get(name), depth - 1)


def _plain(text: str) -> str:
    """Make a code such as API_KEY_INVALID read as words."""
    return re.sub(r"[\s_-]+", " ", text.casefold())
