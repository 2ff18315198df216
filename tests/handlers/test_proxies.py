"""The proxy is a server on loopback, and names resolve only as each test says."""

import asyncio
import os
import socket
import sys
from dataclasses import replace
from io import BytesIO

import httpx
import pytest

from sluicegate import Job
from sluicegate.handlers.connections import Proxies, http_client
from sluicegate.handlers.fetch import FetchFailed, FetchRefused, download
from tests.handlers.stub import Answer, acme, load, redirect


@pytest.fixture
async def proxy(serve, monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    proxy, loop = serve(), asyncio.get_running_loop()
    monkeypatch.setenv("HTTP_PROXY", proxy.url)
    monkeypatch.setenv("HTTPS_PROXY", proxy.url)

    async def resolve(host, port, **options):
        if host in (b"inside.test", b"127.0.0.1"):
            return socket.getaddrinfo("127.0.0.1", port, **options)
        raise socket.gaierror("only the proxy knows this name")

    monkeypatch.setattr(loop, "getaddrinfo", resolve)
    return proxy


def get(url):
    return download(url, BytesIO(), max_bytes=100, allow_private=False)


async def test_a_result_on_another_host_is_fetched_through_the_proxy(proxy, ctx):
    proxy.routes["GET http://api.test/jobs/j"] = {"state": "done", "url": "http://files.test/r"}
    proxy.routes["GET http://files.test/r"] = {"output": 1}
    handler = load(acme("http://api.test", poll={"result_url": "body.url"}))
    async with http_client(verify=False) as http:
        assert (await handler.poll(Job("j"), replace(ctx, http=http))).result == 1
    assert ["Authorization" in request.headers for request in proxy.requests] == [True, False]


async def test_https_is_tunnelled_by_name(proxy):
    with pytest.raises(FetchFailed):
        await get("https://files.test/r")
    assert [request.route for request in proxy.requests] == ["CONNECT files.test:443"]


@pytest.mark.parametrize("host", ["127.0.0.1", "127.0.0.1.", "inside.test", "db", "db.internal"])
async def test_private_addresses_stay_refused(host, proxy):
    proxy.routes["GET http://files.test/r"] = redirect(f"http://{host}:{proxy.server_port}/")
    with pytest.raises(FetchRefused, match="allow_private_urls"):
        await get("http://files.test/r")
    assert len(proxy.requests) == 1


async def test_loopback_never_goes_to_the_proxy(proxy, serve):
    api = serve({"GET /": Answer(b"direct")})
    async with http_client(verify=False) as http:
        assert (await http.get(api.url)).text == "direct"
    assert not proxy.requests


async def test_no_proxy_is_honoured(proxy, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "own.test, https://other.test")
    urls = ["https://api.own.test", "https://other.test", "https://notown.test"]
    assert [Proxies().for_url(httpx.URL(url)) for url in urls] == [None, None, proxy.url]


async def test_a_socks_proxy_says_what_to_install_once_it_is_needed(proxy, serve, monkeypatch):
    monkeypatch.setitem(sys.modules, "socksio", None)
    monkeypatch.delenv("HTTP_PROXY")
    monkeypatch.setenv("ALL_PROXY", f"socks5://127.0.0.1:{proxy.server_port}")
    async with http_client(verify=False) as http:
        assert (await http.get(serve({"GET /": {}}).url)).is_success
        with pytest.raises(httpx.ProxyError, match=r"httpx\[socks\]"):
            await http.get("http://api.test/")
