"""The options that many commands share. `--help` imports this, so it imports only typer."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer


def _inherit_config(ctx: typer.Context, file: Path | None) -> Path | None:
    """Let a command see the `-c` that came before its name."""
    if file:
        ctx.meta["config"] = file
    return ctx.meta.get("config")


ConfigFile = Annotated[
    Path | None,
    typer.Option(
        "--config",
        "-c",
        metavar="FILE",
        callback=_inherit_config,
        help="The configuration, in place of $SLUICEGATE_CONFIG or ./sluicegate.toml.",
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, one object a line.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")]


class Level(StrEnum):
    DEBUG = "debug"
    INFO = "info"
    WARNING = "warning"
    ERROR = "error"


LogLevel = Annotated[Level, typer.Option(case_sensitive=False, help="The least that is logged.")]
