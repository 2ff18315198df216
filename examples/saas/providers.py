"""Stands in for the three paid services, so that trying this costs nothing."""

import base64
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from sluicegate.testing import SimulatedProvider


def text_of(params: dict[str, Any]) -> bytes:
    """This OCR reads plain text, and counts each line as a page."""
    return base64.b64decode(params["content"])


@contextmanager
def running(ports: tuple[int, ...] = (8100, 8101, 8102, 8103)) -> Iterator[tuple[Any, ...]]:
    """Gives the OCR, the model, the video studio, and the address that their results link to."""
    pages = {"pages": lambda params: len(text_of(params).splitlines())}
    with (
        SimulatedProvider(port=ports[0], usage=pages) as ocr,
        SimulatedProvider(port=ports[1]) as model,
        SimulatedProvider(port=ports[2], job_seconds=1) as studio,
        TemporaryDirectory() as folder,
        ThreadingHTTPServer(
            ("127.0.0.1", ports[3]), partial(SimpleHTTPRequestHandler, directory=folder)
        ) as files,
    ):
        url = f"http://127.0.0.1:{files.server_port}"

        def link(name: str, content: bytes) -> str:
            Path(folder, name).write_bytes(content)
            return f"{url}/{name}"

        ocr.result_of = lambda job: {"text": link(f"{job.id}.txt", text_of(job.params))}
        model.chat.answer = lambda body: f"In short: {body['messages'][-1]['content'].split()[-1]}"
        studio.result_of = lambda job: {
            "video": link(f"{job.id}.mp4", f"A film of: {job.params.get('script')}".encode())
        }
        threading.Thread(target=files.serve_forever, daemon=True).start()
        try:
            yield ocr, model, studio, url
        finally:
            files.shutdown()


if __name__ == "__main__":
    with running():
        print("Serving on the ports 8100 to 8103")
        signal.pause()
