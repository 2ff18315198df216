"""A throw-away nginx on loopback, which limits the submits to a provider behind it."""

import shutil
import signal
import socket
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from benchmarks.processes import child
from sluicegate.embedded import HOST, claim_port
from sluicegate.testing import until

_CONFIG = """
daemon off;
master_process off;
pid nginx.pid;
events {{}}
http {{
    client_body_temp_path temp;
    proxy_temp_path temp;
    fastcgi_temp_path temp;
    uwsgi_temp_path temp;
    scgi_temp_path temp;
    log_format answers '$msec $status';
    access_log off;
    limit_req_zone $server_port zone=submits:1m rate={rate};
    limit_req_status 429;
    limit_req_log_level info;
    server {{
        listen {host}:{port};
        location = /jobs {{
            limit_req zone=submits;
            access_log submits.log answers;
            proxy_pass {upstream};
        }}
        location / {{
            proxy_pass {upstream};
        }}
    }}
}}
"""


@dataclass(frozen=True)
class Nginx:
    url: str
    directory: Path

    def refusals(self) -> list[float]:
        """When it refused each submit that it did, by `time.time()`."""
        lines = map(str.split, (self.directory / "submits.log").read_text().splitlines())
        return [float(at) for at, status in lines if status == "429"]


@asynccontextmanager
async def nginx(upstream: str, rate: str) -> AsyncIterator[Nginx]:
    """`rate` is in nginx's terms, such as `10r/s`. There is no burst, and polls are not limited."""
    # Debian leaves it off the PATH of all but root.
    if not (program := shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")):
        raise RuntimeError("this scenario needs nginx; on Debian, `apt install nginx-light`")
    port = claim_port(None, "nginx")
    with tempfile.TemporaryDirectory(prefix="sluicegate-bench-") as name:
        config = Path(name, "nginx.conf")
        text = _CONFIG.format(host=HOST, port=port, upstream=upstream, rate=rate)
        config.write_text(text)  # noqa: ASYNC240
        command = program, "-p", name, "-c", config, "-e", "stderr"
        async with child(*command, stop=signal.SIGTERM) as process:
            await until(lambda: process.returncode is not None or _listens(port))
            if process.returncode is not None:
                raise RuntimeError(f"nginx ended with {process.returncode}")
            yield Nginx(f"http://{HOST}:{port}", Path(name))


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0
