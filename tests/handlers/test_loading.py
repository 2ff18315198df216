import sys

import pytest
from pydantic import BaseModel

from sluicegate.handlers import OcrRequest
from sluicegate.handlers.contract import Handler, Running, Submitted
from sluicegate.handlers.loading import load_handlers, load_object
from sluicegate.model.config import Config
from sluicegate.model.errors import ConfigError, InvalidTask
from tests.handlers.stub import acme, load, submit

HERE = "tests.handlers.test_loading"


class Params(BaseModel):
    url: str


class Echo(Handler[Params]):
    key = "echo"
    job_timeout = "1h"

    def __init__(self, **attributes):
        vars(self).update(attributes)

    async def submit(self, params, ctx):
        self.seen = params
        return Submitted("j1")

    async def poll(self, job, ctx):
        return Running()


ONE = Echo()
SEVERAL = [Echo, Echo(key="other")]


def sign_in_place(params, ctx):
    params.url += f"?for={ctx.task_id}"
    return params


async def sign_key(request, ctx):
    return request.model_copy(update={"url": f"https://files.example/{request.key}?sig=1"})


def sign_json(params, ctx):
    return {"url": f"https://files.example/{params['key']}"}


def forget_to_return(params, ctx):
    pass


@pytest.mark.parametrize(
    ("name", "keys"), [("ONE", {"echo"}), ("Echo", {"echo"}), ("SEVERAL", {"echo", "other"})]
)
def test_imports_name_an_instance_a_class_or_several(name, keys):
    assert load_handlers(Config(imports=[f"{HERE}:{name}"])).keys() == keys


def test_a_module_beside_the_file_is_found(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "beside_the_file.py").write_text("answer = 42")
    (tmp_path / "sluicegate.toml").write_text("")
    assert load_object("beside_the_file:answer", Config.load(tmp_path / "sluicegate.toml")) == 42


@pytest.mark.parametrize(
    ("name", "complaint"),
    [
        ("myapp", "module:name"),
        ("no_such_module:x", "No module named"),
        (f"{HERE}:missing", "no attribute"),
        (f"{HERE}:sign_key", "expected a Handler"),
        (f"{HERE}:Handler", "cannot create"),
    ],
)
def test_a_wrong_import(name, complaint):
    with pytest.raises(ConfigError, match=complaint):
        load_handlers(Config(imports=[name]))


@pytest.mark.parametrize(
    ("handlers", "complaint"),
    [
        ([Echo(key="")], "Echo.key"),
        ([Echo(poll_interval="soon")], "Echo.poll_interval"),
        ([Echo(default_rate="0/s")], "Echo.default_rate"),
        ([Echo(poll=lambda job, ctx: Running())], "async def"),
        ([Echo(), Echo()], "two handlers have the key 'echo'"),
    ],
)
def test_a_wrong_python_handler(handlers, complaint):
    with pytest.raises(ConfigError, match=complaint):
        load_handlers(Config(), handlers)


@pytest.mark.parametrize(
    ("table", "complaint"),
    [
        (acme(pol_interval="1s"), "handlers.x.pol_interval: unknown key"),
        (acme(poll={"suceeded": ["ok"]}), "handlers.x.poll.suceeded: unknown key"),
        (acme(cancel={"path": "/c", "metod": "PUT"}), "handlers.x.cancel.metod: unknown key"),
        (acme(submit={"job_id": "body.["}), "handlers.x.submit.job_id: .*JMESPath"),
        (acme(submit={"job_id": "data.id"}), "handlers.x.submit.job_id: .*must start at"),
        (acme(submit={"job_id": "to_text(body)"}), "Unknown function"),
        (acme(submit={"job_id": None}), "job_id or poll_url"),
        (acme(submit={"headers": {"A": "b\nc"}}), "handlers.x.submit.headers.A"),
        (acme(poll={"path": None}), "needs poll.path"),
        (acme(poll={"path": "/jobs/{id}"}), "must use {job_id}"),
        (acme(poll={"result_path": "/r/{id}"}), "not {id}"),
        (acme(poll={"path": "https://other.example/{job_id}"}), "below base_url"),
        (acme(poll={"failed": ["done"]}), "both success and failure"),
        (acme("api.acme.example"), "handlers.x.base_url"),
        (acme("https://me:pw@api.acme.example"), "password"),
        (acme(poll_interval=0), "handlers.x.poll_interval"),
        (acme(prepare=f"{HERE}:HERE"), "not a function"),
        ({"provider": "acme"}, "no Python handler has this key"),
    ],
)
def test_a_wrong_table(table, complaint):
    with pytest.raises(ConfigError, match=complaint):
        load(table)


def test_a_table_cannot_replace_a_python_handler():
    with pytest.raises(ConfigError, match="has this key already"):
        load_handlers(Config(handlers={"echo": acme()}), [Echo()])


async def test_a_table_adjusts_a_python_handler_without_changing_it(ctx):
    mine, stored = Echo(), Params(url="u")
    table = {"provider": "acme", "poll_interval": "3s", "prepare": f"{HERE}:sign_in_place"}
    handler = load_handlers(Config(handlers={"echo": table}), [mine])["echo"]
    await submit(handler, stored, ctx)
    assert (handler.provider, handler.poll_interval, handler.job_timeout) == ("acme", 3, "1h")
    assert vars(mine) == {"seen": Params(url="u?for=t1")}
    assert stored.url == "u"


async def test_a_hook_on_plain_json_may_supply_what_the_request_needs(serve, ctx):
    api = serve({"POST /jobs": {"id": "j"}})
    table = acme(api.url, submit={"body": {"source": "{url}"}}, prepare=f"{HERE}:sign_json")
    await submit(load(table), {"key": "a.pdf"}, ctx)
    assert api.requests[0].body == {"source": "https://files.example/a.pdf"}


async def test_a_hook_that_returns_nothing_is_explained(ctx):
    with pytest.raises(ConfigError, match="must return the parameters"):
        await submit(load(acme(prepare=f"{HERE}:forget_to_return")), {}, ctx)


def test_options_are_checked_before_a_key_is_signed():
    handler = load({"preset": "baidu-ocr", "prepare": f"{HERE}:sign_key"})
    handler.check(OcrRequest(key="in/a.pdf"))
    with pytest.raises(InvalidTask, match="pages"):
        handler.check(OcrRequest(key="in/a.pdf", pages="1"))


async def test_a_task_stores_the_key_and_the_provider_gets_a_signed_url(serve, deploy):
    api = serve({"POST /jobs": {"id": "j"}, "GET /jobs/j": {"state": "done", "output": "hi"}})
    table = acme(
        api.url,
        request="ocr",
        poll={"result": "{text: body.output}"},
        poll_interval="100ms",
        prepare=f"{HERE}:sign_key",
    )
    client = await deploy({"handlers": {"ocr": table}})
    task = await client.submit(OcrRequest(key="in/a.pdf"))
    record = await task.wait()
    assert record.result["text"] == "hi"
    assert api.requests[0].body == {"url": "https://files.example/in/a.pdf?sig=1"}
    assert "sig=1" not in record.model_dump_json()
