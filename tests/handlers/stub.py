"""A real HTTP server on loopback that answers as a test tells it to, and keeps what it got."""

import json
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from email import message_from_bytes, policy
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl

from sluicegate.handlers.loading import load_handlers
from sluicegate.model.config import Config

KEY = "sk-planted-0123456789"


@dataclass
class Answer:
    body: object = b""
    status: int = 200
    headers: dict = field(default_factory=dict)
    sized: bool = True


@dataclass
class Request:
    method: str
    target: str
    headers: Message
    content: bytes

    @property
    def route(self):
        return f"{self.method} {self.target.partition('?')[0]}"

    @property
    def body(self):
        """The JSON, or the form's fields with each file as (name, content)."""
        kind = self.headers.get_content_type()
        if kind == "application/json":
            return json.loads(self.content)
        if kind != "multipart/form-data":
            return dict(parse_qsl(self.content.decode()))
        head = f"Content-Type: {self.headers['Content-Type']}\r\n\r\n".encode()
        fields = {}
        for part in message_from_bytes(head + self.content, policy=policy.HTTP).iter_parts():
            name, value = part.get_filename(), part.get_payload(decode=True)
            key = part.get_param("name", header="content-disposition")
            fields[key] = (name, value) if name else value.decode()
        return fields


class Stub(ThreadingHTTPServer):
    """`routes` maps "GET /path" to an Answer, a JSON body or a function of the request."""

    request_queue_size = 128

    def __init__(self, routes):
        super().__init__(("127.0.0.1", 0), _Connection)
        self.routes = dict(routes)
        self.requests = []
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=[0.005], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Connection(BaseHTTPRequestHandler):
    def answer(self):
        content = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = Request(self.command, self.path, self.headers, content)
        self.server.requests.append(request)
        answer = self.server.routes.get(request.route, Answer(b"no such route", 501))
        answer = answer(request) if callable(answer) else answer
        answer = answer if isinstance(answer, Answer) else Answer(answer)
        body = answer.body if isinstance(answer.body, bytes) else json.dumps(answer.body).encode()
        self.send_response_only(answer.status)
        length = {"Content-Length": len(body)} if answer.sized else {}
        for name, value in (length | answer.headers).items():
            self.send_header(name, value)
        self.end_headers()
        with suppress(ConnectionError):  # A client hangs up on a reply that is over its cap.
            self.wfile.write(body)

    do_CONNECT = do_GET = do_POST = do_PUT = do_DELETE = answer

    def log_message(self, *_):
        pass


def redirect(url, status=302):
    return Answer(status=status, headers={"Location": url})


def in_turn(*answers):
    """A route that gives these answers one after another, and then stays with the last."""
    left = list(answers)
    return lambda request: left.pop(0) if len(left) > 1 else left[0]


def load(table, **config):
    return load_handlers(Config.parse({"handlers": {"x": table}, **config}))["x"]


def acme(url="http://127.0.0.1", submit=(), poll=(), **keys):
    """A small table with some keys changed. None takes a key out."""
    submit = {"path": "/jobs", "job_id": "body.id", **dict(submit)}
    poll = {
        "path": "/jobs/{job_id}",
        "status": "body.state",
        "succeeded": ["done"],
        "failed": ["error"],
        "result": "body.output",
        "error": "body.message",
        **dict(poll),
    }
    calls = {"submit": submit, "poll": poll}
    present = {
        name: {k: v for k, v in call.items() if v is not None} for name, call in calls.items()
    }
    return {"base_url": url, **present, **keys}


async def submit(handler, params, ctx):
    """Take parameters through the steps that a client and a worker do."""
    model = handler.params_model.model_validate(params)
    handler.check(model)
    return await handler.submit(await handler.prepare(model, ctx), ctx)
