"""What the table of the AssemblyAI preset cannot say."""

from typing import Any

import httpx
import jmespath
from pydantic import BaseModel

from sluicegate.handlers.contract import Context
from sluicegate.handlers.http.billed import Prepared
from sluicegate.handlers.http.handler import HttpHandler
from sluicegate.handlers.http.inline import FileStream
from sluicegate.handlers.http.tables import Submit
from sluicegate.model.errors import InvalidTask
from sluicegate.model.files import File, is_file

_UPLOAD_URL = jmespath.compile("body.upload_url")


class AssemblyAi(HttpHandler):
    """Takes a local file in a call of its own, which costs nothing and gives the `audio_url`."""

    def adapt(self, values: dict[str, Any]) -> Submit:
        if is_file(values.get("file")):
            if "audio_url" in values:
                raise ValueError("give file or audio_url, not both")
            del values["file"]
        return self.table.submit

    async def prepare(self, params: BaseModel, ctx: Context) -> Prepared:
        values = params.model_dump()
        if not is_file(values.get("file")):
            return await super().prepare(params, ctx)
        file = File.of(values.pop("file"))
        request = httpx.Request(
            "POST",
            f"{self.table.base_url}/upload",
            headers={"Content-Type": "application/octet-stream", "Content-Length": str(file.size)},
            content=FileStream(ctx.copies[str(file.sha256)]),
        )
        reply = await self.endpoint.send(request, ctx)
        if reply.refusal(self.table.errors) == "rejected":
            raise InvalidTask(f"the provider refuses the file {file.path!r}: {reply}")
        if not (reply.response.is_success and (url := reply.word(_UPLOAD_URL))):
            raise reply.error("the upload failed", self.table.errors)
        return await super().prepare(type(params)(**values, audio_url=url), ctx)
