"""The application's functions, as the workers call them.

They share files with the run, in the directory that the environment names.
"""

import asyncio
import os
import zlib
from pathlib import Path

import httpx

from tests.chaos.plan import DIRECTORY_VARIABLE, KEY_VARIABLE, KEYS_URL_VARIABLE, SLOW

FINALS = "finals"
KEYS = "keys"


def prepare(params, ctx):
    if switch(_directory(), "prepare").exists() and zlib.crc32(ctx.task_id.encode()) % 3 == 0:
        raise RuntimeError("prepare fails for a third of the tasks")
    return params


async def slow_prepare(params, ctx):
    while ctx.tenant == SLOW and switch(_directory(), "slow_prepare").exists():  # noqa: ASYNC110
        await asyncio.sleep(0.1)
    return params


def on_final(record):
    if switch(_directory(), "on_final").exists():
        raise RuntimeError("on_final fails")
    _write(FINALS, record.id, record.status, record.ended_at.isoformat())


def credential(ctx):
    key = httpx.post(os.environ[KEYS_URL_VARIABLE], trust_env=False).json()["key"]
    _write(KEYS, key, os.environ[KEY_VARIABLE], ctx.account)
    return key


def switch(directory, hook):
    """The hook fails, or hangs, while this file exists."""
    return directory / f"{hook}.fails"


def read(directory, name):
    """The rows that the hooks have written."""
    file = directory / name
    return [tuple(line.split()) for line in file.read_text().splitlines()] if file.exists() else []


def _write(name, *words):
    with (_directory() / name).open("a") as file:
        file.write(f"{' '.join(words)}\n")


def _directory():
    return Path(os.environ[DIRECTORY_VARIABLE])
