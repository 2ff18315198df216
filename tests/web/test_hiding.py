"""A field shows to a reader or a tenant only once it is on that role's list."""

from datetime import UTC, datetime
from types import SimpleNamespace
from typing import get_args

import pytest
from pydantic import BaseModel

from sluicegate import ErrorCode
from sluicegate.model.records import TaskError, TaskSummary
from sluicegate.model.reports import Reason
from sluicegate.web import Caller
from sluicegate.web.hiding import ALLOWED, Viewer
from sluicegate.web.tenant_messages import error_for_tenant, wait_for_tenant

OF_THE_JOB = {"provider", "account", "job_id", "provider_status"}
HIDDEN_FIELDS = {
    "reader": {"Record": {"params", "metadata", "result", "files"}},
    "tenant": {
        "LimitUse": {"source"},
        "TaskSummary": OF_THE_JOB,
        "Record": OF_THE_JOB | {"warning", "polls", "jobs"},
    },
}


def models_in(annotation):
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return {annotation}
    return {model for part in get_args(annotation) for model in models_in(part)}


@pytest.mark.parametrize("role", HIDDEN_FIELDS)
def test_every_field_is_either_allowed_or_known_to_be_hidden(role):
    """Add a new field to the role's list in `hiding`, or else to `HIDDEN_FIELDS`."""
    for model, allowed in ALLOWED[role].items():
        fields = model.model_fields
        hidden = HIDDEN_FIELDS[role].get(model.__name__, set())
        assert fields.keys() ^ allowed.keys() == hidden, model
        # A reply without a required field would not fit the OpenAPI document.
        assert not [name for name in hidden if fields[name].is_required()], model
        for name in (name for name, rule in allowed.items() if rule is None):
            assert models_in(fields[name].annotation) <= ALLOWED[role].keys(), (model, name)


@pytest.mark.parametrize("role", HIDDEN_FIELDS)
def test_a_field_or_a_report_that_nobody_has_allowed_is_not_shown(role, monkeypatch):
    class NewReport(BaseModel):
        cost: str = "s3cr3t"

    class NewTask(TaskSummary, NewReport):
        pass

    state = SimpleNamespace(client=None)
    viewer = Viewer(SimpleNamespace(app=SimpleNamespace(state=state)), Caller(role, "ann"))
    task = NewTask(id="a", handler="ocr", tenant="t1", created_at=datetime.now(UTC))

    assert viewer.hide(task).tenant == "t1"
    assert "s3cr3t" not in viewer.hide(task).model_dump_json()
    monkeypatch.delitem(ALLOWED[role][TaskSummary], "tenant")
    assert viewer.hide(task).tenant is None
    with pytest.raises(TypeError, match="NewReport"):
        viewer.hide([NewReport()])


def test_a_tenant_gets_our_own_words_for_every_code_and_reason():
    for code in ErrorCode:
        shown = error_for_tenant(TaskError(code=code, message="s3cr3t"))
        assert (shown.code, shown.message == "s3cr3t") == (code, code.startswith("policy_"))
    reasons = {wait_for_tenant(reason)[0] for reason in get_args(Reason)}
    assert not {reason for reason in reasons if "account" in reason or "provider" in reason}
    assert not reasons & {"budget", "rate"}
