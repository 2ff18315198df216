"""The dashboard: pages rendered on the server, plain forms, and a script that keeps them fresh."""

from fastapi import FastAPI
from starlette.exceptions import HTTPException

from sluicegate.web.dashboard import (
    assets,
    batches,
    controls,
    overview,
    sign_in,
    task_actions,
    tasks,
    tenants,
    usage,
)
from sluicegate.web.dashboard.page import unrouted
from sluicegate.web.dashboard.readings import Readings


def add_dashboard(app: FastAPI) -> None:
    app.state.readings = Readings()
    app.state.banner = ""  # for the top of every page
    app.add_exception_handler(HTTPException, unrouted)
    for pages in (
        assets,
        sign_in,
        overview,
        tenants,
        controls,
        tasks,
        task_actions,
        batches,
        usage,
    ):
        app.include_router(pages.router, include_in_schema=False)
