"""Any id or name as one segment of a path: `{id:segment}` in a route, `segment(id)` in a link.

An ASGI server decodes a path before it is routed, after which the task "a/events" cannot be told
from the events of the task "a". So slashes and percent signs are kept escaped until then.
"""

from dataclasses import dataclass
from urllib.parse import unquote

from starlette.convertors import Convertor, register_url_convertor
from starlette.types import ASGIApp, Receive, Scope, Send

from sluicegate.model.segments import read_segment, segment


class _Segment(Convertor[str]):
    regex = "[^/]+"

    def convert(self, value: str) -> str:
        return read_segment(value)

    def to_string(self, value: str) -> str:
        return segment(value)


register_url_convertor("segment", _Segment())


@dataclass
class KeepEscapes:
    app: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            raw = (scope.get("raw_path") or b"").decode("latin-1")
            parts = [unquote(part) for part in raw.split("/")]
            if "/".join(parts) != scope["path"]:  # an outer app has rewritten the path
                parts = scope["path"].split("/")
            path = "/".join(part.replace("%", "%25").replace("/", "%2F") for part in parts)
            scope = {**scope, "path": path}
        await self.app(scope, receive, send)
