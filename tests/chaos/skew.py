"""Wall clocks that are wrong: for a whole process where that can be had, else for `time.time`."""

import os
import sys
import time
from pathlib import Path

SOURCE = Path(__file__).with_suffix(".c")
VARIABLE = "CHAOS_SKEW"
_TRUE_TIME = "CHAOS_TRUE_TIME"


def environment(seconds, library):
    preload = {"LD_PRELOAD": str(library)} if library else {}
    return {VARIABLE: str(seconds), _TRUE_TIME: str(time.time() - time.monotonic()), **preload}


def apply():
    """In the process that got that environment, add whatever skew no library has."""
    wanted = float(os.environ[_TRUE_TIME]) + int(os.environ[VARIABLE])
    if lacking := round(wanted - (time.time() - time.monotonic())):
        true_time = time.time
        time.time = lambda: true_time() + lacking
        print("Only time.time is skewed in this worker.", file=sys.stderr)
