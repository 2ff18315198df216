"""An `on_final` function for the workers, which only notes when it was called."""

import os
import time
from pathlib import Path

FILE = "BENCHMARK_FINALS"
"""The variable that names the file of these times."""


async def note(record: object) -> None:
    with Path(os.environ[FILE]).open("a") as file:  # noqa: ASYNC230
        file.write(f"{time.monotonic()}\n")
