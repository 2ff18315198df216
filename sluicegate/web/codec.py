"""Temporal's codec protocol, with which its web UI and its CLI show encrypted payloads."""

import json
from urllib.parse import urlsplit

from fastapi import Request, Response
from google.protobuf import json_format
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.routing import Route
from temporalio.api.common.v1 import Payloads

from sluicegate.client import Client
from sluicegate.model.errors import BadInput
from sluicegate.web.auth import one_of

_MOST_METADATA = 20
"""Temporal gives a payload a few keys. Protobuf's parser is slow over each."""


def routes(ui_url: str | None) -> list[Route]:
    """Temporal's UI may call these routes, and no others, with the cookie of the dashboard."""
    origins = ["{0.scheme}://{0.netloc}".format(urlsplit(ui_url))] if ui_url else []

    async def codec(request: Request) -> Response:
        request.state.sluicegate_origins = origins
        return await _convert(request)

    cors = Middleware(
        CORSMiddleware,
        allow_origins=origins,
        allow_methods=["POST"],
        allow_headers=["Authorization", "Authorization-Extras", "X-Namespace"],
        allow_credentials=True,
    )
    return [
        Route(f"/codec/{way}", codec, methods=["POST", "OPTIONS"], middleware=[cors])
        for way in ("encode", "decode")
    ]


def _parse(body: bytes) -> Payloads:
    try:
        document = json.loads(body)
        if any(
            len(each.get("metadata") or ()) > _MOST_METADATA
            for each in document.get("payloads") or ()
        ):
            raise BadInput(f"a payload's metadata may have at most {_MOST_METADATA} keys")
        return json_format.ParseDict(document, Payloads(), ignore_unknown_fields=True)
    except BadInput:
        raise
    except (json_format.ParseError, ValueError, TypeError, AttributeError):
        raise BadInput('the body must be {"payloads": [...]}, as Temporal sends it') from None


async def _convert(request: Request) -> Response:
    await one_of("operator")(request)
    payloads = _parse(await request.body())
    client: Client = request.app.state.client
    if codec := client.temporal.data_converter.payload_codec:
        encoding = request.url.path.endswith("/encode")
        if encoding:
            await client.deployment.keys.before_write()
        try:
            await (codec.encode_wrapper if encoding else codec.decode_wrapper)(payloads)
        except Exception as error:  # A user's codec may raise anything.
            raise BadInput(f"the codec refuses these payloads: {error}") from error
    return Response(json_format.MessageToJson(payloads, indent=None), media_type="application/json")
