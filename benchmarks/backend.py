"""A server that has the results' files, and takes the webhooks of the tasks' ends."""

import os
import time
from functools import cache
from typing import Any

from standardwebhooks import Webhook

from sluicegate.testing.http import Listener, Reply, Request

FILE_BYTES = 100_000
"""The size of a job's file, unless its parameter `file_bytes` asks for more."""


@cache
def _file(size: int) -> Reply:
    return Reply(200, os.urandom(size), {"Content-Type": "image/png"})


class Backend:
    """It serves until its process ends."""

    def __init__(self, secret: str) -> None:
        self.heard: dict[str, float] = {}
        """By task, when the first signed event came that told of its success and its file."""
        self._verifier = Webhook(secret)
        (listener := Listener(self._answer)).serve()
        self.url = f"http://127.0.0.1:{listener.port}"

    def _answer(self, request: Request) -> Reply:
        if request.method == "GET":
            return _file(int(request.path.split("/")[1]))
        event: Any = self._verifier.verify(request.body, dict(request.headers))
        record = event["data"]
        sizes = [file["size"] for file in record["files"]]
        expected = record["params"].get("file_bytes", FILE_BYTES)
        if record["status"] != "SUCCEEDED" or sizes != [expected]:
            raise RuntimeError(f"{record['id']} ended {record['status']}, with files of {sizes}")
        self.heard.setdefault(record["id"], time.monotonic())
        return Reply(200, {})
