"""The simulated provider's callbacks."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx

from sluicegate.testing.faults import Faults
from sluicegate.testing.log import JobEntry, Log, RequestEntry


class Caller:
    """Posts `{"id": ...}` to a job's address when the job ends. It never tries again."""

    def __init__(self, lock: threading.Condition, log: Log, faults: Faults) -> None:
        """`lock` is the provider's, which is notified when a job ends before its time."""
        self._lock, self._log, self._faults = lock, log, faults
        self._waiting: list[JobEntry] = []
        self._closed = False
        self._thread = threading.Thread(target=self._watch, daemon=True)

    def expect(self, job: JobEntry) -> None:
        with self._lock:
            self._waiting.append(job)
            if not (self._thread.is_alive() or self._closed):
                self._thread.start()
            self._lock.notify_all()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._lock.notify_all()

    def _watch(self) -> None:
        http = httpx.Client(timeout=60, trust_env=False)
        with http, ThreadPoolExecutor(32) as senders, self._lock:
            while not self._closed:
                for job in [job for job in self._waiting if not job.running]:
                    self._waiting.remove(job)
                    entry = RequestEntry(time.monotonic(), job_id=job.id, params=job.params)
                    fault = self._faults.take(entry, job)
                    reply = fault and fault.reply
                    body = reply.body if reply else {"id": job.id}
                    content = body if isinstance(body, bytes) else json.dumps(body).encode()
                    for _ in range(fault.copies if fault and not reply else 1):
                        senders.submit(self._send, http, job, content)
                soonest = min((job.end for job in self._waiting), default=float("inf"))
                self._lock.wait(min(soonest - time.monotonic(), threading.TIMEOUT_MAX))

    def _send(self, http: httpx.Client, job: JobEntry, content: bytes) -> None:
        self._faults.wait_for_release()
        entry = RequestEntry(time.monotonic(), job_id=job.id, params=job.params)
        with suppress(httpx.HTTPError):
            headers = {"Content-Type": "application/json"}
            reply = http.post(job.callback_url or "", content=content, headers=headers)
            entry.status = reply.status_code
        self._log.callbacks.append(entry)
