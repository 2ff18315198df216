"""`sluicegate serve`, which takes the providers' callbacks."""

import os
import secrets
import subprocess
import sys

from sluicegate import embedded
from sluicegate.testing import until


class Serve:
    """It comes back on the same port, since running jobs have that in their addresses."""

    def __init__(self, directory):
        self._log = directory / "serve.log"
        self._port = embedded.claim_port(None, "serve")
        self._process = None
        self.url = f"http://{embedded.HOST}:{self._port}"

    async def start(self, config_file, address):
        command = [sys.executable, "-m", "sluicegate", "serve", "-c", config_file]
        env = {"TEMPORAL_ADDRESS": address, "SLUICEGATE_TOKEN": secrets.token_hex(24)}
        with self._log.open("ab") as log:
            earlier = log.tell()
            self._process = process = subprocess.Popen(  # noqa: ASYNC220
                [*command, f"--host={embedded.HOST}", f"--port={self._port}"],
                env=os.environ | env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

        def serves():
            assert process.poll() is None, f"serve exited, and {self._log} says why"
            return self.url.encode() in self._log.read_bytes()[earlier:]

        await until(serves)

    def kill(self):
        if self._process:
            self._process.kill()
            self._process.wait()
