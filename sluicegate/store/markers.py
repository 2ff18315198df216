"""Reading what a workflow's local activities returned, which its history keeps in markers."""

import json
from typing import Any

from temporalio.api.history.v1 import HistoryEvent
from temporalio.client import WorkflowExecution
from temporalio.converter import ActivitySerializationContext

from sluicegate.store.deployment import Deployment


async def local_result(
    deployment: Deployment, run: WorkflowExecution, event: HistoryEvent, activity: str, kind: Any
) -> Any:
    """None unless the event records a result of the activity with this name."""
    marker = event.marker_recorded_event_attributes
    if marker.marker_name != "core_local_activity" or "result" not in marker.details:
        return None
    about = json.loads(marker.details["data"].payloads[0].data)
    if about["activity_type"] != activity:
        return None
    context = ActivitySerializationContext(
        namespace=run.namespace,
        workflow_id=run.id,
        workflow_type=run.workflow_type,
        activity_id=about["activity_id"],
        activity_type=activity,
        activity_task_queue=run.task_queue,
        is_local=True,
    )
    [result] = await deployment.decode_activity(context, marker.details["result"].payloads, kind)
    return result
