"""The stylesheets, the scripts and the icon. They need no token: the sign-in page uses them."""

import hashlib
from importlib.resources import files

from fastapi import APIRouter, HTTPException, Response

_TYPES = {
    **dict.fromkeys(("style.css", "uplot.css"), "text/css"),
    **dict.fromkeys(("live.js", "charts.js", "uplot.js"), "text/javascript"),
    "icon.svg": "image/svg+xml",
}
_CONTENTS = {name: (files(__package__) / "static" / name).read_bytes() for name in _TYPES}
VERSION = hashlib.sha256(b"".join(_CONTENTS.values())).hexdigest()[:12]
"""In their addresses, so that browsers can keep them and yet notice an upgrade."""

router = APIRouter()


@router.get("/static/{name}")
async def asset(name: str, v: str = "") -> Response:
    if name not in _TYPES:
        raise HTTPException(404)
    keep = {"Cache-Control": "max-age=31536000, immutable"} if v == VERSION else {}
    return Response(_CONTENTS[name], media_type=_TYPES[name], headers=keep)
