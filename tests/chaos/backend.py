"""The two servers beside the providers: one has the results' files, and one takes the webhooks."""

import base64
import hmac
import json
import random

from sluicegate.testing import SimulatedProvider
from sluicegate.testing.http import Listener, Reply
from tests.chaos.evidence import Delivery

_SIZES = 1_000, 100_000, 1_500_000
"""The largest is written in several pieces."""


def content_of(name):
    """The file of the task with this name."""
    rng = random.Random(name)
    return rng.randbytes(rng.choice(_SIZES))


def result_of(job, files_url):
    links = {"files": [f"{files_url}/{job.name}.bin"]} if job.params.get("file") else {}
    return SimulatedProvider.result_of(job) | links


def is_signed(headers, body, secret):
    """By the standard, apart from the product's library. The workers' times are wrong by design."""
    signed = f"{headers.get('webhook-id')}.{headers.get('webhook-timestamp')}.".encode() + body
    digest = base64.b64encode(hmac.digest(base64.b64decode(secret), signed, "sha256"))
    return f"v1,{digest.decode()}" in headers.get("webhook-signature", "").split()


class Backend:
    """They serve until their process ends."""

    def __init__(self, secret):
        self.deliveries = set()
        self.refuses_webhooks = False
        self._secret = secret
        self.files_url, self.webhook_url = _serve(self._give_file), _serve(self._take_webhook)

    def _give_file(self, request):
        content = content_of(request.path.removeprefix("/").removesuffix(".bin"))
        return Reply(200, content, {"Content-Type": "application/octet-stream"})

    def _take_webhook(self, request):
        if self.refuses_webhooks:
            return Reply(503, {})
        record = json.loads(request.body)["data"]
        signed = is_signed(request.headers, request.body, self._secret)
        self.deliveries.add(Delivery(record["id"], record["status"], signed))
        return Reply(200, {})


def _serve(answer):
    (listener := Listener(answer)).serve()
    return f"http://127.0.0.1:{listener.port}"
