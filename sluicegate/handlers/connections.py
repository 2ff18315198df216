"""The HTTP client that handlers are given as `ctx.http`."""

from http.cookiejar import CookieJar, DefaultCookiePolicy
from typing import Any

import httpx


def http_client(**options: Any) -> httpx.AsyncClient:
    """A client that accounts can share: it keeps no cookies."""
    return httpx.AsyncClient(cookies=CookieJar(DefaultCookiePolicy(allowed_domains=[])), **options)
