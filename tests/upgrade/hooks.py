"""An `on_final` that both versions' workers can import. It fails while a file says so."""

import os
from pathlib import Path


def on_final(record):
    calls = Path(os.environ["CALLS_FILE"])
    if calls.with_suffix(".broken").exists():
        raise RuntimeError("not now")
    with calls.open("a") as file:
        print(record.id, record.status, file=file)
