"""The form that a model's answer must have."""

import re
from typing import Any

from pydantic_core import from_json

_WRAPPED = re.compile(r"(?:<think>.*?</think>\s*)?(?:```(?:json)?(.*)```|(.*))", re.DOTALL)
"""A server that enforces no format lets a model think aloud first, and put its JSON in a fence."""


def json_in(text: str) -> Any:
    """Return the JSON that an answer consists of. Raises ValueError."""
    match = _WRAPPED.fullmatch(text.strip())
    assert match
    try:
        return from_json(match[1] or match[2] or "", allow_inf_nan=False)
    except (ValueError, TypeError) as error:
        raise ValueError(f"it is not JSON ({error})") from None
