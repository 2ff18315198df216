"""A server that has the results' files, and takes the webhooks of the tasks' ends."""

import os
import time
from typing import Any

from standardwebhooks import Webhook

from sluicegate.testing.http import Listener, Reply, Request

FILE_BYTES = 100_000


class Backend:
    """It serves until its process ends."""

    def __init__(self, secret: str) -> None:
        self.heard: dict[str, float] = {}
        """By task, when the first signed event came that told of its success and its file."""
        self._verifier = Webhook(secret)
        self._file = Reply(200, os.urandom(FILE_BYTES), {"Content-Type": "image/png"})
        (listener := Listener(self._answer)).serve()
        self.url = f"http://127.0.0.1:{listener.port}"

    def _answer(self, request: Request) -> Reply:
        if request.method == "GET":
            return self._file
        event: Any = self._verifier.verify(request.body, dict(request.headers))
        record = event["data"]
        sizes = [file["size"] for file in record["files"]]
        if record["status"] != "SUCCEEDED" or sizes != [FILE_BYTES]:
            raise RuntimeError(f"{record['id']} ended {record['status']}, with files of {sizes}")
        self.heard.setdefault(record["id"], time.monotonic())
        return Reply(200, {})
