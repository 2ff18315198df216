"""The embedded server answers the searches that we often make without reading every task."""

import re
import sqlite3
from contextlib import closing
from functools import partial

import pytest

from sluicegate import Client, Config
from sluicegate.client.connection import connect_local
from sluicegate.embedded import DATABASE, embedded_server
from sluicegate.recovery.audit import Audit
from sluicegate.recovery.old_runs import renew_old_runs
from sluicegate.recovery.terminated import Terminated

COLUMNS = {
    "ExecutionStatus": "status",
    "WorkflowType": "workflow_type_name",
    "WorkflowId": "workflow_id",
    "TaskQueue": "task_queue",
    "StartTime": "start_time",
    "CloseTime": "close_time",
    "SluicegateStatus": "Keyword01",
    "SluicegateTenant": "Keyword02",
}


def plan(database, query):
    """The indexes that SQLite uses, with the terms and the order that Temporal adds to a search."""
    terms = re.sub(r"\w+", lambda word: COLUMNS.get(word[0], word[0]), query)
    with closing(sqlite3.connect(database)) as connection:
        steps = connection.execute(
            "EXPLAIN QUERY PLAN SELECT * FROM executions_visibility WHERE namespace_id = 'n' "
            f"AND ({terms}) AND TemporalNamespaceDivision IS NULL ORDER BY "
            "coalesce(close_time, '9999-12-31 23:59:59+00:00') DESC, start_time DESC, run_id"
        )
        return set(re.findall(r"USING INDEX (\w+)", str(steps.fetchall()))) or {"no index"}


@pytest.mark.slow
async def test_a_search_reads_only_the_runs_that_may_match(tmp_path, monkeypatch):
    async with embedded_server(tmp_path, ui=False, sync=False) as server:
        client = Client(await connect_local(server.address), config=Config.parse(""))
        deployment, service = client.deployment, client.temporal.workflow_service
        queries = []

        async def record(real, request, **options):
            queries.append(request.query)
            return await real(request, **options)

        async def indexes(search):
            queries.clear()
            await search
            return set().union(*(plan(tmp_path / DATABASE, query) for query in queries))

        for call in "list_workflow_executions", "count_workflow_executions":
            monkeypatch.setattr(service, call, partial(record, getattr(service, call)))

        assert await indexes(deployment.runs_of("x")) == {"by_workflow_id"}
        # Each of these three also looks for tasks that were reset, by status.
        running, owned = client.list(status="RUNNING"), client.list(tenant="t")
        assert await indexes(anext(running, None)) == {"by_keyword_01", "by_status"}
        assert await indexes(anext(owned, None)) == {"by_keyword_02", "by_status"}
        assert await indexes(client.count(tenant="t")) == {"by_keyword_02", "by_status"}
        assert await indexes(Terminated(deployment).round()) == {"by_status"}
        assert await indexes(renew_old_runs(deployment)) == {"by_workflow_type"}
        audit = Audit(deployment)._open_workflows()
        assert await indexes(audit) == {"by_workflow_type", "by_keyword_01"}
