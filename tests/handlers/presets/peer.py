"""A local server that speaks one provider's protocol, with that provider's preset aimed at it."""

from sluicegate import Config, TaskSpec
from sluicegate.handlers.catalog import Catalog
from sluicegate.handlers.contract import Job
from tests.handlers.presets.protocols import chat, common, ocr, other, video
from tests.handlers.stub import load, submit

PROTOCOLS = vars(ocr) | vars(video) | vars(other) | vars(chat)
OPENAI, ANTHROPIC = "openai-chat", "anthropic-messages"


def catalog_of(preset, table=()):
    table = {"preset": preset, "defaults": {"model": "m"}, **dict(table)}
    return Catalog(Config(handlers={"x": table}))


def estimate(preset, table=(), **params):
    return catalog_of(preset, table).estimate(TaskSpec(handler="x", params=params))


class Peer:
    """A provider that accepts and finishes a job for the right key, until told otherwise."""

    def __init__(self, preset, serve):
        self.api, self.store = serve(), serve(common.files())
        self.speaks = PROTOCOLS[preset.replace("-", "_")](self.api.url, self.store.url)
        self.table = {"preset": preset, "base_url": self.api.url}
        self.handler = load(self.table, allow_private_urls=True)
        self.job = Job(self.speaks.job_id)
        self.on_submit(self.speaks.accepted)
        self.calls = [self.submit]
        if not self.handler.direct:
            self.calls.append(self.poll)
            self.on_poll(self.speaks.succeeded)
        for route, answer in self.speaks.more.items():
            self.on(route, answer)

    def on(self, route, answer):
        def guarded(request):
            header, value = self.speaks.auth
            if request.headers[header] != value:
                return self.speaks.expired
            return answer(request) if callable(answer) else answer

        self.api.routes[route.partition("?")[0]] = guarded

    def on_submit(self, answer):
        self.on(self.speaks.submit, answer)

    def on_poll(self, answer):
        self.on(self.speaks.poll, answer)

    def on_every_call(self, answer):
        self.on_submit(answer)
        if not self.handler.direct:
            self.on_poll(answer)

    def submit(self, ctx):
        return submit(self.handler, self.speaks.params, ctx)

    def outcome(self, ctx):
        """Make the call that gives the result."""
        return self.calls[-1](ctx)

    def poll(self, ctx):
        return self.handler.poll(self.job, ctx)
