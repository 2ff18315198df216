"""The dashboard: pages rendered on the server, plain forms, and a script that keeps them fresh."""

from fastapi import FastAPI

from sluicegate.web.dashboard import assets, controls, limits, sign_in, task_actions, tasks, usage
from sluicegate.web.dashboard.monitor import Monitor


def add_dashboard(app: FastAPI) -> None:
    app.state.monitor = Monitor(app.state.client)
    for pages in (assets, sign_in, limits, controls, tasks, task_actions, usage):
        app.include_router(pages.router, include_in_schema=False)
