"""The `call` table: what it makes of an answer, and the tables that it refuses."""

import pytest
from pydantic import BaseModel

from sluicegate import ConfigError, Failed, Handler, Succeeded
from sluicegate.handlers.http.replies import UnexpectedReply
from sluicegate.handlers.loading import load_handlers
from sluicegate.model.config import Config
from sluicegate.model.units import parse_duration
from tests.handlers.stub import Answer, acme, load, submit


@pytest.fixture
def call(serve, ctx):
    def make(answer, params=None, table=(), **keys):
        api = serve({"POST /answer": answer})
        handler = load({"base_url": api.url, "call": {"path": "/answer", **keys}, **dict(table)})
        return submit(handler, params or {"q": "why"}, ctx)

    return make


async def test_the_answer_is_picked_from_the_reply(call):
    def echo(request):
        return {"id": 7, "text": request.body["ask"]}

    answer = await call(echo, body={"ask": "{q}?"}, result="body.text", job_id="body.id")
    assert (answer.result, answer.job_id) == ("why?", "7")
    assert (await call(Answer(b"plain"), result_format="text")).result == "plain"
    assert (await call({"n": 0}, result="body.n")).result == 0


async def test_a_common_request_gets_its_common_result(call):
    params = {"url": "https://files.example/a.pdf"}
    answer = await call({"md": "# A"}, params, {"request": "ocr"}, result="{text: body.md}")
    assert (answer.result.text, answer.result.raw) == ("# A", {"md": "# A"})


@pytest.mark.parametrize(
    ("reply", "result", "misconfigured"),
    [
        (Answer(b"", 204), "body", True),
        ({}, "body", False),
        ({"text": ""}, "body.text", False),
        ({"text": None}, "{text: body.text}", False),
        ({"output": "words"}, "body.text", True),
    ],
)
async def test_an_empty_answer_is_not_success(call, reply, result, misconfigured):
    answer = await call(reply, result=result)
    assert (answer.code, answer.misconfigured) == ("no_result", misconfigured)
    assert "call.allow_empty" in answer.message
    assert isinstance(await call(reply, result=result, allow_empty=True), Succeeded)


async def test_an_error_inside_http_200_is_not_a_result(call):
    failed = Failed("it broke", "job_failed", usage={})
    assert await call({"error": "it broke"}) == failed
    assert await call({"text": "half", "why": "it broke"}, error="body.why") == failed


async def test_an_answer_over_the_cap_fails_and_is_not_unknown(call):
    answer = await call({"text": "x" * 2000}, table={"max_reply_bytes": 1000})
    assert answer.code == "result_too_large"


async def test_a_provider_that_only_accepts_the_call_is_pointed_out(call):
    with pytest.raises(UnexpectedReply, match="describe it with submit and poll"):
        await call(Answer({"id": "j1"}, 202))


async def test_a_wrong_path_is_named(call):
    answer = await call(Answer({}, 404))
    assert answer.misconfigured
    assert "call.path" in answer.message


@pytest.mark.parametrize(
    ("table", "complaint"),
    [
        (acme(call={"path": "/a"}), "cannot go with `submit`"),
        ({"base_url": "http://127.0.0.1", "call": {}}, "handlers.x.call.path"),
        ({"base_url": "http://127.0.0.1", "call": {"path": "/", "result": "text"}}, "must start"),
        ({"call": {"path": "/a"}}, "handlers.x.base_url"),
        ({"preset": "replicate", "call": {"path": "/a"}}, "handlers.x.call"),
    ],
)
def test_a_mistaken_table_is_explained(table, complaint):
    with pytest.raises(ConfigError, match=complaint):
        load(table)


class Params(BaseModel):
    pass


class Direct(Handler[Params]):
    key = "x"

    async def submit(self, params, ctx):
        return Succeeded(1)


def test_a_direct_call_has_longer_to_answer_than_a_submit():
    class Impatient(Direct):
        submit_timeout = 5

    table = {"base_url": "http://127.0.0.1", "call": {"path": "/"}}
    handlers = [load(acme()), load(table), Direct(), Impatient()]
    assert [parse_duration(each.submit_timeout) for each in handlers] == [60, 300, 300, 5]


def test_find_without_poll_is_refused():
    class Finder(Direct):
        async def find(self, params, ctx):
            return None

    with pytest.raises(ConfigError, match="Finder has find but no poll"):
        load_handlers(Config(), [Finder()])


async def test_the_usage_is_reported_with_or_without_a_result(call):
    usage = {"tokens": "body.used"}
    for text in ("words", ""):
        answer = await call({"text": text, "used": 9}, result="body.text", usage=usage)
        assert answer.usage == {"tokens": 9}
