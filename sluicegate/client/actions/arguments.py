"""Kinds of argument that several actions have."""

from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field, StrictInt, ValidationInfo

from sluicegate.model.errors import BadInput
from sluicegate.model.units import is_typed
from sluicegate.model.usage import parse_amount


def _whole_number(value: object, info: ValidationInfo) -> object:
    """Read what a person has typed, such as "-3" or "1,000". Programs have to give a number."""
    if not (isinstance(value, str) and is_typed(info)):
        return value
    digits = value.strip().removeprefix("-")
    if (amount := parse_amount(digits)) != int(amount):
        raise BadInput(f"must be a whole number, not {value[:40]!r}")
    return int(amount) if digits == value.strip() else -int(amount)


_TYPED = BeforeValidator(_whole_number)

Count = Annotated[StrictInt, Field(ge=0), _TYPED]
Priority = Annotated[StrictInt, Field(ge=-(2**63), lt=2**63), _TYPED]
Reason = Annotated[str, Field(min_length=0), AfterValidator(lambda text: text[:1000])]
"""A long one is cut short, since it must not keep a provider from being paused."""
