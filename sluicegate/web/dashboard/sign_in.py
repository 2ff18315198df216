"""Signing in with a token, and out."""

import re
from typing import Annotated

from fastapi import APIRouter, Form, HTTPException, Request, Response
from fastapi.responses import RedirectResponse

from sluicegate.web.auth import Tokens
from sluicegate.web.dashboard.page import AnyPage, Page, PageRoute

_OWN_PATH = re.compile(r"/(?![/\\])[!-~]*")
"""A browser takes a path that begins with two slashes, of either kind, for another host."""

router = APIRouter(route_class=PageRoute)


@router.get("/sign-in")
async def by_link(request: Request, token: str = "") -> Response:
    return await sign_in(request, token)


@router.post("/sign-in")
async def sign_in(
    request: Request,
    token: Annotated[str, Form()] = "",
    name: Annotated[str, Form()] = "",
    after: Annotated[str, Form()] = "",
) -> Response:
    page = Page(request, None)
    response = RedirectResponse(after if _OWN_PATH.fullmatch(after) else page.url(), 303)
    if await _tokens(request).sign_in(request, response, token, name):
        return response
    problem = "That is not this server's token." if token else None
    return page.render("sign_in.html", 401, after=after, name=name, problem=problem)


@router.post("/sign-out")
async def sign_out(page: AnyPage) -> Response:
    response = RedirectResponse(page.url(), 303)
    await _tokens(page.request).sign_out(page.request, response)
    return response


def _tokens(request: Request) -> Tokens:
    if not isinstance(tokens := request.app.state.authenticate, Tokens):
        raise HTTPException(404, "the application that this is part of signs its users in")
    return tokens
