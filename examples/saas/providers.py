"""Stands in for the three paid services, so that trying this costs nothing."""

import signal
from typing import Any

from sluicegate.testing import JobEntry, SimulatedProvider


class Ocr(SimulatedProvider):
    def __init__(self, **options: Any) -> None:
        super().__init__(usage={"pages": "pages"}, **options)

    @staticmethod
    def result_of(job: JobEntry) -> dict[str, Any]:
        return {"text": f"The text of {job.params['url']}"}


class Model(SimulatedProvider):
    def __init__(self, **options: Any) -> None:
        super().__init__(usage={"tokens": lambda params: len(params["prompt"].split())}, **options)

    @staticmethod
    def result_of(job: JobEntry) -> dict[str, Any]:
        return {"text": f"In short: {job.params['prompt'].split()[-1]}"}


if __name__ == "__main__":
    with Ocr(job_seconds=10, port=8100), Ocr(job_seconds=2, port=8101), Model(port=8102):
        print("Serving on the ports 8100, 8101 and 8102")
        signal.pause()
