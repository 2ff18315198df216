"""What the tables of Gitee AI's presets cannot say."""

import re
from typing import Any

import httpx
import jmespath

from sluicegate.handlers.contract import Context, Failed, Submitted, Succeeded, Throttled
from sluicegate.handlers.http.handler import HttpHandler
from sluicegate.handlers.http.replies import Reply, UnexpectedReply
from sluicegate.handlers.http.tables import Call, Submit
from sluicegate.handlers.presets.parameters import default_model, moved, uploading
from sluicegate.model.files import is_file

_REFUSAL = jmespath.compile("body.status == 'failure' && body.output.error")
_TOO_MANY_JOBS = re.compile(r"concurren|too many (\w+ )?(task|job)|并发", re.IGNORECASE)
_QUOTA = Call(method="GET", path="/tasks/available-quota")
_FREE_SLOTS = jmespath.compile("body.available")


class Gitee(HttpHandler):
    """Refuses one job too many inside HTTP 200, with a reply that looks like a failed job."""

    async def _accepted(self, reply: Reply, ctx: Context) -> Submitted | Succeeded | Failed:
        if not (refusal := reply.pick(_REFUSAL)):
            return await super()._accepted(reply, ctx)
        # Gitee documents no code or wording for this refusal, so its quota is asked too.
        if _TOO_MANY_JOBS.search(reply.excerpt(refusal)) or await self._is_full(ctx):
            raise Throttled(str(reply), retry_after=reply.retry_after)
        return Failed(str(reply), job_id=reply.word(self.table.submit.job_id))

    async def _is_full(self, ctx: Context) -> bool:
        try:
            quota = await self.endpoint.follow(self.endpoint.build(_QUOTA, {}), ctx)
        except (httpx.HTTPError, UnexpectedReply):
            return False  # Raising would make a plain refusal into an unknown outcome.
        return quota.word(_FREE_SLOTS) == "0"


class GiteeVideo(Gitee):
    """Has another path, and other models, for a video that starts from an image."""

    def adapt(self, values: dict[str, Any]) -> Submit:
        if "image_url" not in values:
            default_model(values, "Wan2.1-T2V-14B", self)
            return self.table.submit
        default_model(values, "Wan2_2-I2V-A14B", self)
        submit = moved(self.table.submit, "/generations", "/image-to-video")
        if is_file(values["image_url"]):
            return uploading(submit, values, "image_url", "image")
        return submit
