"""A package's names, each imported at its first use, so that a program loads only what it needs."""

import sys
from collections.abc import Mapping, Sequence


def export_lazily(package: str, modules: Mapping[str, Sequence[str]]) -> None:
    """`modules` gives the names to take from each module, whose path starts at the package.

    Type checkers cannot follow this, so the package also imports them under `TYPE_CHECKING`.
    """
    homes = {name: f"{package}.{module}" for module, names in modules.items() for name in names}
    members = vars(sys.modules[package])

    def get(name: str) -> object:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        # Unlike importlib, this obeys Temporal's sandbox. The answer is not kept, since a sandbox
        # may have a copy of its own.
        return getattr(__import__(homes[name], fromlist=[name]), name)

    members.update(__all__=sorted(homes), __getattr__=get, __dir__=lambda: [*members, *homes])
