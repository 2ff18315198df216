"""Which submits ask for a callback, and what an address gives away."""

import base64
from dataclasses import replace

import httpx
import pytest

from sluicegate import Config, ConfigError, Context
from sluicegate.handlers.credentials import Credentials
from sluicegate.handlers.http.callbacks import named_job
from sluicegate.store.addresses import callback_url, read_token
from sluicegate.store.job_record import Call
from tests.handlers.stub import load, submit

URL = "https://gate.example/callbacks/x"
OCR, VIDEO = {"url": "https://files.example/1.pdf"}, {"prompt": "a cat", "model": "m"}


async def sent(table, params, url=URL):
    """The submit's request, which goes no further than this process."""
    requests = []

    def keep(request):
        requests.append(request)
        return httpx.Response(400)

    async with httpx.AsyncClient(transport=httpx.MockTransport(keep)) as http:
        ctx = replace(Context("t", "key", http), callback_url=url)
        await submit(load(table), params, ctx)
    return requests[0]


def text(request):
    return (
        httpx.Response(200, content=request.read()).text + f"{request.url} {dict(request.headers)}"
    )


@pytest.mark.parametrize(
    ("preset", "params", "expected"),
    [
        ("replicate", {"input": {}}, f'"webhook":"{URL}","webhook_events_filter":["completed"]'),
        ("assemblyai", {"audio_url": "a"}, f'"webhook_url":"{URL}"'),
        ("fal", {"model": "a/b", "input": {"x": 1}}, "a/b?fal_webhook=https%3A%2F%2Fgate.example"),
        ("mineru", OCR, f'"callback":"{URL}","seed":"sluicegate"'),
        ("datalab", OCR, "&webhook_url=https%3A%2F%2Fgate.example"),
        ("llamaparse", OCR | {"model": "fast"}, f'_configurations":[{{"webhook_url":"{URL}"'),
        ("ark-video", VIDEO, f'"callback_url":"{URL}"'),
        ("gitee-video", VIDEO, f"'x-webhook': '{URL}'"),
    ],
)
async def test_a_preset_asks_only_where_the_vendor_could_call(preset, params, expected):
    table = {"preset": preset}
    assert expected in text(await sent(table, params))

    plain = text(await sent(table, params, None))
    assert text(await sent(table | {"callback": False}, params)) == plain
    for host in ("http://gate.example", "https://10.0.0.7", "https://localhost", "https://[::1]"):
        assert text(await sent(table, params, f"{host}/callbacks/x")) == plain


async def test_a_server_of_ones_own_may_call_any_address_but_ogc_is_not_asked():
    local, base = "http://127.0.0.1:8240/callbacks/x", {"base_url": "http://docling:5001"}
    assert local in text(await sent({"preset": "docling"} | base, OCR, local))
    ogc = await sent({"preset": "ogc-processes"} | base, {"process": "echo"}, local)
    assert "callbacks" not in text(ogc)


async def test_a_tasks_own_webhook_and_a_vendors_limit_on_length_are_respected():
    own = await sent({"preset": "replicate"}, {"webhook": "https://mine.example"})
    assert own.read() == b'{"webhook":"https://mine.example"}'
    long = await sent({"preset": "llamaparse"}, OCR | {"model": "fast"}, URL + "x" * 200)
    assert "webhook" not in text(long)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"callback": {"job_id": "id"}}, "must start at"),
        ({"callback": {"body": {"webhook": "x"}}}, "must send {callback_url}"),
        ({"callback": {"query": {"a": "{name}"}}}, "cannot use {name}"),
        ({"preset": "openai-chat", "callback": {}}, "cannot go with `callback`"),
        (
            {
                "preset": "azure-ocr",
                "base_url": "https://a.example",
                "callback": {"job_id": "body.id"},
            },
            "needs poll.path",
        ),
    ],
)
def test_a_mistake_in_the_table_is_named(table, message):
    with pytest.raises(ConfigError, match=message):
        load({"preset": "replicate"} | table)


@pytest.mark.parametrize("url", ["gate.example", "https://a:b@gate.example", "https://a/?x", ""])
def test_public_url_must_be_a_plain_address(url):
    with pytest.raises(ConfigError, match="public_url: must be an address"):
        Config.parse({"public_url": url})


@pytest.mark.parametrize(
    ("body", "id"),
    [
        (b'{"id": "j1"}', "j1"),
        (b'{"id": 7}', "7"),
        *((b'{"id": %s}' % odd, None) for odd in (b"true", b'" "', b"[1]", b'"\\ud800"', b"1e999")),
        (b'{"id": "%s"}' % (b"x" * 9000), None),
        (b"[" * 100_000, None),
        (b"\xff", None),
    ],
    ids=lambda value: str(value)[:20],
)
def test_only_a_usable_id_is_read_from_a_callback(body, id):
    assert named_job(load({"preset": "replicate"}).callback, body, {}) == id


def test_an_address_shows_no_task_id_and_messages_show_no_address():
    who = {"handler": "h", "provider": "p", "account": None, "tenant": None}
    call = Call(task_id="acme-corp/invoice-17", idempotency_key="k", **who)
    url = callback_url("https://gate.example", b"secret", call)
    token = url.rpartition("/")[2]

    assert read_token(b"secret", token) == (call.task_id, call.mark)
    assert read_token(b"another", token) is None
    assert b"acme" not in base64.urlsafe_b64decode(token + "==")
    assert token not in Credentials().scrub_message(f'{{"webhook": "{url}"}}')
    for slash in ("\\/", "\\\\\\/", "%2F", "%2f", "%252F", "&#x2F;", "&#47;"):
        assert token not in Credentials().scrub_message(url.replace("/", slash)), slash
