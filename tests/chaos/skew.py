"""Wall clocks that are wrong: for a whole process where that can be had, else for `time.time`."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

VARIABLE = "CHAOS_SKEW"
_TRUE_TIME = "CHAOS_TRUE_TIME"


def build_library(directory):
    """The library to preload, or None without Linux and a C compiler."""
    if sys.platform != "linux" or not shutil.which("cc"):
        return None
    source, library = Path(__file__).with_suffix(".c"), directory / "skew.so"
    built = subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source, "-ldl"], check=False)
    return None if built.returncode else library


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
