"""The HTTP API, the dashboard and providers' callbacks, as one ASGI app."""

from importlib.util import find_spec

if not all(map(find_spec, ("fastapi", "itsdangerous", "jinja2", "python_multipart", "uvicorn"))):
    raise ModuleNotFoundError(
        "the dashboard and the HTTP API need the extra `web`: pip install 'sluicegate[web]'",
        name=__name__,
    )

from sluicegate.web.app import create_app
from sluicegate.web.auth import Caller, Tokens

__all__ = ["Caller", "Tokens", "create_app"]
