"""Tokens, the sign-in cookie and the guard against other sites, on routes made for the purpose."""

import time

import pytest
from fastapi import Request, Response

from sluicegate import ConfigError
from sluicegate.model.segments import segment
from sluicegate.web import Caller, Tokens, create_app
from sluicegate.web.auth import Anyone, Operator
from tests.web.support import READ_TOKEN, TOKEN


@pytest.fixture
def site(web, deploy):
    async def start(**options):
        site = await web(await deploy(worker=False), **options)

        @site.app.get("/test/who/{text:segment}")
        async def who(caller: Anyone, text: str):
            return [caller.role, caller.name, text]

        @site.app.post("/test/change")
        async def change(caller: Operator):
            return caller.name

        @site.app.post("/test/enter")
        async def enter(request: Request, response: Response, token: str, name: str = ""):
            return await request.app.state.authenticate.sign_in(request, response, token, name)

        return site

    return start


async def signed_in(site, token=TOKEN, name=""):
    browser = site.http()
    assert (await browser.post("/test/enter", params={"token": token, "name": name})).json()
    return browser


@pytest.mark.parametrize("prefix", ["", "/ops/gate"])
async def test_any_text_is_one_segment_of_a_path(site, prefix):
    site = await site(prefix=prefix)
    for text in ["a", "a/b", "a%2Fb", "%", "/", ".", "..", "...", "a/../b", "é ?#+\\", "日本"]:
        reply = await site.operator.get(f"/test/who/{segment(text)}")
        assert reply.json() == ["operator", "api@127.0.0.1", text]
    assert (await site.stranger.get("/healthz")).json() == {"status": "ok"}


async def test_the_cookie_works_on_every_copy_until_it_expires_or_the_token_changes(
    site, monkeypatch
):
    first, second = await site(), await site()
    changed = await site(authenticate=Tokens("another-token-altogether", READ_TOKEN))
    host = {"Host": "gate.example"}
    reply = await first.http(**host).post("/test/enter", params={"token": TOKEN, "name": "Zoë"})
    cookie = reply.headers["set-cookie"]
    assert TOKEN not in cookie
    assert "HttpOnly" in cookie
    headers = {"Cookie": cookie.partition(";")[0], **host}

    reply = await second.http(**headers).get("/test/who/x")
    assert reply.json() == ["operator", "Zoë@127.0.0.1", "x"]
    assert (await changed.http(**headers).get("/test/who/x")).status_code == 401
    later = int(time.time()) + 8 * 86400
    monkeypatch.setattr("itsdangerous.TimestampSigner.get_timestamp", lambda _: later)
    assert (await second.http(**headers).get("/test/who/x")).status_code == 401


async def test_signing_in_gives_the_role_of_the_token(site):
    site = await site(prefix="/gate")
    reader = await signed_in(site, READ_TOKEN)

    assert (await reader.get("/test/who/x")).json()[0] == "reader"
    assert (await reader.post("/test/change")).json()["error"]["code"] == "forbidden"
    assert [cookie.path for cookie in reader.cookies.jar] == ["/gate"]
    for wrong in ("", "é", TOKEN[:-1]):
        reply = await site.stranger.post("/test/enter", params={"token": wrong})
        assert (reply.json(), dict(reply.cookies)) == (False, {})


@pytest.mark.parametrize("own", [False, True], ids=["the sign-in", "one's own cookie"])
async def test_another_origins_page_changes_nothing(site, own):
    def by_cookie(request):
        return Caller.operator("ann") if request.cookies.get("session") == "ann" else None

    trusted = "https://app.example"
    site = await site(authenticate=by_cookie if own else None, trusted_origins=[trusted])
    browser = site.http(Cookie="session=ann") if own else await signed_in(site)

    for headers in [
        {"Sec-Fetch-Site": "cross-site", "Origin": "https://other.example"},
        {"Sec-Fetch-Site": "same-site", "Origin": "http://127.0.0.1:1"},
        {"Sec-Fetch-Site": "cross-site", "Authorization": "Bearer anything"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
    ]:
        reply = await browser.post("/test/change", headers=headers)
        assert (reply.status_code, reply.json()["error"]["code"]) == (403, "cross_site"), headers
    for headers in [
        {"Sec-Fetch-Site": "same-origin"},
        {"Origin": site.url},
        {"Sec-Fetch-Site": "same-site", "Origin": trusted},
        {},
    ]:
        assert (await browser.post("/test/change", headers=headers)).status_code == 200, headers
    followed_link = await browser.get("/test/who/x", headers={"Sec-Fetch-Site": "cross-site"})
    assert followed_link.status_code == 200
    assert followed_link.headers["x-frame-options"] == "DENY"


async def test_a_page_that_holds_a_token_may_be_of_any_origin(site):
    headers = {"Sec-Fetch-Site": "cross-site", "Origin": "https://other.example"}
    assert (await (await site()).operator.post("/test/change", headers=headers)).status_code == 200


@pytest.mark.parametrize("answer", [True, "operator"])
async def test_an_authenticate_that_returns_no_caller_lets_nobody_in(site, answer):
    site = await site(authenticate=lambda request: answer)
    reply = await site.operator.get("/test/who/x")
    assert (reply.status_code, reply.json()["error"]["code"]) == (500, "internal")


@pytest.mark.parametrize(
    ("token", "read_token", "complaint"),
    [
        ("", READ_TOKEN, "set SLUICEGATE_TOKEN"),
        ("secret", "", "SLUICEGATE_TOKEN must be 16 or more"),
        (TOKEN, "é" * 20, "SLUICEGATE_READ_TOKEN must be 16 or more ASCII"),
        (TOKEN, TOKEN, "must differ"),
    ],
)
async def test_there_is_no_open_mode(deploy, monkeypatch, token, read_token, complaint):
    monkeypatch.setenv("SLUICEGATE_TOKEN", token)
    monkeypatch.setenv("SLUICEGATE_READ_TOKEN", read_token)
    with pytest.raises(ConfigError, match=complaint):
        create_app(await deploy(worker=False))
