import asyncio
from io import BytesIO

import pytest

from sluicegate.handlers import fetch
from sluicegate.handlers.bodies import TooLarge
from sluicegate.handlers.fetch import FetchFailed, FetchRefused, download, is_public
from tests.handlers.stub import Answer, redirect


def get(url, file=None, allow_private=True):
    return download(url, file or BytesIO(), max_bytes=100, allow_private=allow_private)


@pytest.mark.parametrize(
    "address",
    [
        *["127.0.0.1", "0.0.0.0", "10.1.2.3", "172.16.0.1", "192.168.1.1", "169.254.1.1"],
        *["100.64.0.1", "224.0.0.1", "::", "::1", "fe80::1%lo", "fd00::1", "fec0::1", "ff02::1"],
        *["::ffff:10.0.0.1", "::10.0.0.1", "64:ff9b::10.0.0.1", "2002:a00:1::"],
    ],
)
def test_addresses_that_are_not_public(address):
    assert not is_public(address)


@pytest.mark.parametrize("address", ["8.8.8.8", "2606:4700::1", "64:ff9b::8.8.8.8"])
def test_public_addresses(address):
    assert is_public(address)


async def test_a_download_follows_redirects(serve):
    store = serve({"GET /b": Answer(b"x" * 100, headers={"Content-Type": "image/png"})})
    front = serve({"GET /a": redirect(f"{store.url}/b")})
    file = BytesIO()
    assert await get(f"{front.url}/a", file) == "image/png"
    assert file.getvalue() == b"x" * 100


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "2130706433", "[::ffff:127.0.0.1]"])
async def test_loopback_is_refused_however_it_is_spelt(host, serve):
    store = serve()
    with pytest.raises(FetchRefused, match="allow_private_urls"):
        await get(f"http://{host}:{store.server_port}/", allow_private=False)
    assert not store.requests


async def test_the_address_is_checked_again_after_a_redirect(serve, monkeypatch):
    inside = serve()
    outside = serve({"GET /": redirect(inside.url)})
    monkeypatch.setattr(fetch, "is_public", lambda _: not outside.requests)
    with pytest.raises(FetchRefused, match="private"):
        await get(outside.url, allow_private=False)
    assert (len(outside.requests), len(inside.requests)) == (1, 0)


async def test_a_name_is_looked_up_once_so_that_it_cannot_be_rebound(serve, monkeypatch):
    store = serve({"GET /": Answer(b"ok")})
    loop, looked_up = asyncio.get_running_loop(), []
    resolve = loop.getaddrinfo

    async def own_dns(host, *args, **options):
        looked_up.append(host)
        return await resolve("127.0.0.1", *args, **options)

    monkeypatch.setattr(loop, "getaddrinfo", own_dns)
    await get(f"http://files.test:{store.server_port}/")
    assert looked_up == [b"files.test"]
    assert store.requests[0].headers["Host"] == f"files.test:{store.server_port}"


@pytest.mark.parametrize(
    ("answer", "raised"),
    [
        (Answer(b"x" * 101), TooLarge),
        (Answer(b"x" * 101, sized=False), TooLarge),
        (Answer(status=404), FetchRefused),
        (redirect("/"), FetchRefused),
        (redirect("ftp://127.0.0.1/"), FetchRefused),
        (Answer(status=429), FetchFailed),
        (Answer(status=500), FetchFailed),
        (Answer(b"cut", headers={"Content-Length": 50}), FetchFailed),
    ],
)
async def test_failures_are_permanent_or_not_and_never_show_a_signature(answer, raised, serve):
    file = BytesIO()
    with pytest.raises(raised) as caught:
        await get(serve({"GET /": answer}).url + "/?signature=hush", file)
    assert "hush" not in str(caught.value)
    assert len(file.getvalue()) <= 100


@pytest.mark.parametrize(
    "url", ["file:///a.pdf", "a.pdf", "http://", "http://127.0.0.1:99999", "\n"]
)
async def test_only_web_urls_are_fetched(url):
    with pytest.raises(FetchRefused):
        await get(url)
