"""`init` and `keygen`: what a new deployment starts from."""

import os
from importlib.resources import files
from pathlib import Path

from sluicegate.cli.common import command, note, print_json, say
from sluicegate.cli.options import AsJson, ConfigFile
from sluicegate.model.config import DEFAULT_FILE
from sluicegate.model.errors import BadInput
from sluicegate.store.encryption import key_id, new_key


@command
async def init(as_json: AsJson = False, config: ConfigFile = None) -> None:
    path = Path(config or os.environ.get("SLUICEGATE_CONFIG") or DEFAULT_FILE)
    try:
        with path.open("xb") as file:  # noqa: ASYNC230
            file.write(files("sluicegate.cli").joinpath("starter.toml").read_bytes())
    except OSError as error:
        raise BadInput(f"will not write {path}: {error.strerror}") from None
    if as_json:
        print_json({"file": str(path)})
    else:
        say(f"Wrote {path}. Describe your provider in it, then run `sluicegate check`.")


@command
async def keygen(as_json: AsJson = False) -> None:
    key = new_key()
    if as_json:
        print_json({"key": key, "id": key_id(key)})
    else:
        say(key)
        note(f"Messages call this key {key_id(key)}. Without it, what it encrypts is lost.")
