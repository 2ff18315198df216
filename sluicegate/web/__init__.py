"""The HTTP API, the dashboard and providers' callbacks, as one ASGI app."""

try:
    import python_multipart  # noqa: F401  FastAPI would miss it only later, with another error
    import uvicorn  # noqa: F401

    from sluicegate.web.app import create_app
    from sluicegate.web.auth import Caller, Tokens
    from sluicegate.web.caps import TenantCaps
except ImportError as error:
    raise ImportError(
        f"the extra `web` is not installed ({error}); run: pip install 'sluicegate[web]'"
    ) from error

__all__ = ["Caller", "TenantCaps", "Tokens", "create_app"]
