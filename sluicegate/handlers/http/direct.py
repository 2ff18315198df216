"""The handler of a table with `call`, whose provider answers in one long request."""

from dataclasses import replace
from typing import Any

import jmespath

from sluicegate.handlers.bodies import TooLarge, Unusable
from sluicegate.handlers.contract import Context, Failed, Submitted, Succeeded
from sluicegate.handlers.http import lookups
from sluicegate.handlers.http.billed import TableHandler
from sluicegate.handlers.http.reading import NotNow, ResultReader
from sluicegate.handlers.http.replies import Reply, UnexpectedReply
from sluicegate.handlers.http.tables import DirectCall, DirectTable
from sluicegate.model.records import ErrorCode

_USUAL_ERROR = jmespath.compile("body.error")


class DirectHandler(TableHandler[DirectTable]):
    table_model = DirectTable

    @property
    def _billed(self) -> tuple[str, DirectCall]:
        return "call", self.table.call

    @property
    def gives_whole_reply(self) -> bool:
        return self.table.call.result.expression == "body"

    async def submit(self, params: Any, ctx: Context) -> Submitted | Succeeded | Failed:
        try:
            return await super().submit(params, ctx)
        except TooLarge as error:  # The answer came, so the outcome is not unknown.
            return Failed(str(error), error.code, usage={})

    async def probe(self, ctx: Context) -> None:
        await lookups.probe(None, self.table, self.endpoint, ctx)

    async def _accepted(self, reply: Reply, ctx: Context) -> Succeeded | Failed:
        call, response = self.table.call, reply.response
        if response.status_code == 202:
            raise UnexpectedReply(
                "the provider has only accepted the call, and may be running a job; if that is "
                f"how it works, describe it with submit and poll: {reply}"
            )
        if call.result_format == "json" and response.content and "body" not in reply.document:
            # It may be a proxy's page, which says nothing of what the provider did.
            raise UnexpectedReply(
                f'the answer is not JSON; for text, set call.result_format = "text": {reply}'
            )
        reader = ResultReader("call", call, self._result_model, self.read_text, reply)
        try:
            answer = self._read(reply, reader)
        except Unusable as error:
            answer = Failed(str(error), error.code)
        except NotNow as error:
            # A wrong expression would otherwise pay for every waiting task and keep no answer.
            answer = Failed(str(error), ErrorCode.NO_RESULT, misconfigured=self._misfits(reader))
        usage = reply.usage(call.usage) or {}  # Unlike None, this says that the call was paid for.
        return replace(answer, job_id=reply.word(call.job_id), usage=usage)

    def _misfits(self, reader: ResultReader) -> bool:
        return reader.misfits(reader.ended)

    def _read(self, reply: Reply, reader: ResultReader) -> Succeeded | Failed:
        call = self.table.call
        # Where the whole body is the result, an error inside HTTP 200 must not pass for one.
        whole_body = call.result.expression == "body"
        if words := reply.pick(call.error or (_USUAL_ERROR if whole_body else None)):
            return Failed(reply.excerpt(words), ErrorCode.JOB_FAILED)
        return Succeeded(reader.checked(reader.value(reply), reply))
