"""What the table of the fal preset cannot say."""

from dataclasses import replace
from typing import Any
from urllib.parse import unquote, urlsplit

from sluicegate.handlers.contract import Context, Failed, Submitted, Succeeded
from sluicegate.handlers.http.handler import HttpHandler
from sluicegate.handlers.http.tables import Submit
from sluicegate.handlers.http.templates import fill_path
from sluicegate.handlers.presets.parameters import require_model


class Fal(HttpHandler):
    """Takes the model in the path and its input as the whole body, and names a job by its path."""

    def adapt(self, values: dict[str, Any]) -> Submit:
        require_model(values, "fal-ai/flux/dev")
        if others := values.keys() - {"model", "input"}:
            raise ValueError(f"it takes model and input; put {min(others)} inside input")
        if not isinstance(body := values.get("input"), dict):
            raise ValueError("input must be an object that holds the model's inputs")
        path = fill_path(self.table.submit.path, values)
        values.clear()
        values.update(body)
        return self.table.submit.model_copy(update={"path": path})

    async def submit(self, params: Any, ctx: Context) -> Submitted | Succeeded | Failed:
        answer = await super().submit(params, ctx)
        if not isinstance(answer, Submitted):
            return answer
        path = unquote(urlsplit(answer.job_id).path)
        return replace(answer, job_id=path.strip("/").removesuffix("/status"))
