"""Keeps the recording machine out of what is stored. As a program, it is `sluicegate` with that."""

import getpass
import re
import socket
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

_FOLDERS = (
    sys.prefix,
    sys.base_prefix,
    Path(__file__).parents[2],
    tempfile.gettempdir(),
    Path.home(),
)
_HOST = re.escape(socket.gethostname().encode())
# A short name may turn up in binary data by chance, but not in an identity or a queue's name.
_HOST_IN_USE = re.compile(rb"(?<=\w\w@)%b|%b(?=:[0-9a-f]{8}-)" % (_HOST, _HOST))
_PRIVATE = [f"{getpass.getuser()}@", *(f"{folder}/" for folder in _FOLDERS)]


@contextmanager
def anonymously():
    with (
        # Identities and the log of changes name the user and the host of each client.
        patch("getpass.getuser", return_value="recorder"),
        patch("socket.gethostname", return_value="nowhere"),
        # A failure's stack trace has paths, and may be encrypted before anyone can remove it.
        patch("traceback.format_tb", return_value=[]),
    ):
        yield


def without_the_servers_host(database):
    """The server's own housekeeping names its host. Stored lengths must stay as they are."""
    return _HOST_IN_USE.sub(lambda host: b"x" * len(host[0]), database)


def check(name, data):
    if _HOST_IN_USE.search(data):
        raise ValueError(f"{name} contains the host's name")
    for private in _PRIVATE:
        if private.encode() in data:
            raise ValueError(f"{name} contains {private}")


if __name__ == "__main__":
    from sluicegate.cli import main

    with anonymously():
        main()
