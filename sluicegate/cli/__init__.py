"""The `sluicegate` command."""

import gc
import io
import signal
import sys

from sluicegate.cli.app import app


def main() -> None:
    # SIGTERM acts as Ctrl-C, so that a command stops the servers that it started. A shell starts
    # background jobs with SIGINT ignored, which must not make them ignore SIGTERM too.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))

    # The output may be in an encoding that lacks a character, as a pipe is on Windows.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")

    # Importing makes many objects and hardly any garbage. `common.command` turns this on again.
    gc.disable()
    try:
        app(prog_name="sluicegate")
    finally:
        gc.freeze()  # or Python's exit spends its time searching them for garbage
