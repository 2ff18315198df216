"""What the peers that label reviews share. Each is run with its settings as JSON."""

import csv
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from pydantic import BaseModel


class Settings(BaseModel):
    file: Path
    out: Path
    url: str
    model: str
    prompt: str
    max_tokens: int
    at_once: int
    per_second: int | None
    resumes: bool
    """Whether to keep answers for a second run, where the peer leaves that to its user."""
    database: str | None


class Label(BaseModel, extra="forbid"):
    sentiment: Literal["positive", "neutral", "negative"]
    topics: list[str]


SETTINGS = Settings.model_validate_json(sys.argv[1])
with SETTINGS.file.open(newline="") as _file:
    ROWS = list(csv.DictReader(_file))
PROMPTS = [SETTINGS.prompt.format(**row) for row in ROWS]
PER_MINUTE = SETTINGS.per_second and SETTINGS.per_second * 60
REQUEST = {
    "max_tokens": SETTINGS.max_tokens,
    "response_format": {
        "type": "json_schema",
        "json_schema": {"name": "Label", "strict": True, "schema": Label.model_json_schema()},
    },
}
"""It is made once. The `openai` package's `parse` would spend time on it in every call."""


def write(answers: Iterable[str | None]) -> None:
    """Check each row's answer, and write it beside the row. A row that failed has None."""
    with SETTINGS.out.open("w", newline="") as file:
        table = csv.DictWriter(file, [*ROWS[0], *Label.model_fields])
        table.writeheader()
        for row, answer in zip(ROWS, answers, strict=True):
            table.writerow(row | (dict(Label.model_validate_json(answer)) if answer else {}))
