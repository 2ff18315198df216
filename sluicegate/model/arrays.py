"""Named tuples that have gained fields since release 0.1, which stores them as arrays.

That release cannot read a longer array. Leaving out the new fields while they have their defaults
lets it read all that uses nothing new, and keeps it from misreading the rest.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from pydantic import GetCoreSchemaHandler
from pydantic_core import CoreSchema, SchemaSerializer, core_schema

T = TypeVar("T", bound=type)


def extended(*, after: int) -> Callable[[T], T]:
    """Store only the first `after` fields, unless a later one is set."""

    def decorate(cls: Any) -> Any:
        defaults = tuple(cls._field_defaults[name] for name in cls._fields[after:])
        shortened = core_schema.plain_serializer_function_ser_schema(
            lambda value: value[:after] if value[after:] == defaults else value[:]
        )

        def schema(source: type, handler: GetCoreSchemaHandler) -> CoreSchema:
            return core_schema.no_info_after_validator_function(
                lambda value: value, handler(source), serialization=shortened
            )

        # Pydantic uses the first where it knows a field's type, and the second where it does not.
        cls.__get_pydantic_core_schema__ = staticmethod(schema)
        cls.__pydantic_serializer__ = SchemaSerializer(
            core_schema.any_schema(serialization=shortened)
        )
        return cls

    return decorate
