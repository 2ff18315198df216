"""Changes to a task's parameters that several presets make before a submit."""

from typing import Any

from sluicegate.handlers.http.billed import TableHandler
from sluicegate.handlers.http.tables import Submit


def require_model(values: dict[str, Any], example: str | None = None) -> None:
    """Vendors retire models, so a default would one day fail every task."""
    if not values.get("model"):
        such = f", such as {example!r}" if example else ""
        raise ValueError(f"it needs a model{such}; give each task one, or set defaults.model")


def default_model(values: dict[str, Any], model: str, handler: TableHandler[Any]) -> str:
    """For a preset that chooses the model itself. Its table's prices are then that model's."""
    named = str(values.setdefault("model", model))
    handler.check_priced("model", named, model)
    return named


def make_list(values: dict[str, Any], name: str) -> None:
    """A list in the table itself would be sent empty where the parameter is missing."""
    if isinstance(values.get(name), str):
        values[name] = [values[name]]


def uploading(submit: Submit, values: dict[str, Any], name: str, field: str) -> Submit:
    """Return the call that uploads the file in the parameter `name` as a form's `field`."""
    values[field] = values.pop(name)
    return submit.model_copy(update={"encoding": "multipart", "upload": {field: f"{{{field}}}"}})


def moved(submit: Submit, old: str, new: str) -> Submit:
    return submit.model_copy(update={"path": submit.path.replace(old, new)})
