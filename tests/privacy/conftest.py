import pytest

from sluicegate.store.encryption import new_key
from tests.cli.conftest import cli, no_server, serve  # noqa: F401


@pytest.fixture
def keys(monkeypatch):
    """`keys(config, "a", "b")` is that configuration with these keys."""
    made = {"none": "none"}

    def with_keys(config, *names):
        variable = "KEYS_" + "_".join(names)
        monkeypatch.setenv(variable, ",".join(made.setdefault(name, new_key()) for name in names))
        return config | {"encryption_keys_env": variable}

    return with_keys
