"""`map`: a batch whose rows come from a data frame or from dicts, and whose outcomes go back."""

import asyncio
import re
import sys
import threading
from collections.abc import Callable, Coroutine, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing
from pathlib import Path
from typing import Any, TypedDict, TypeVar, Unpack, cast

from sluicegate.batch.downloads import Downloads
from sluicegate.batch.frames import Frame
from sluicegate.batch.input.taskfile import TaskFile
from sluicegate.batch.output import Columns, Tally, joined
from sluicegate.batch.plan import Choice
from sluicegate.batch.progress import Standing
from sluicegate.batch.run import Options, Run
from sluicegate.batch.server import Server, batch_server
from sluicegate.batch.spool import spooled
from sluicegate.batch.state import open_state
from sluicegate.client import Client
from sluicegate.handlers.contract import Handler
from sluicegate.handlers.prompts import Prompt
from sluicegate.model.config import Config
from sluicegate.model.errors import BadInput
from sluicegate.model.garbage import rare_collections
from sluicegate.model.logs import log
from sluicegate.model.under_test import working_data
from sluicegate.model.units import DurationLike, counted, parse_duration
from sluicegate.model.usage import Usage, parse_quantities
from sluicegate.store.disk import DEFAULT_DIRECTORY
from sluicegate.worker import Worker

T = TypeVar("T")

_NAME = re.compile(r"\w[\w .-]{0,99}")


class MapOptions(TypedDict, total=False):
    """As the options of `sluicegate run`."""

    name: str
    """Names the batch, so that a call with it goes on from the last. The handler's key if unset."""
    prompt: str
    columns: Sequence[str]
    tenant: str
    account: str
    priority: int
    limit: int
    sample: int
    max_usage: str
    dedupe: bool
    retry_failed: bool
    may_pay_twice: bool
    task_per_row: bool
    batch_api: bool
    finish_within: DurationLike
    window: int
    progress: bool
    """Show a line on standard error. Unless set, it does in a terminal or a notebook."""


def map(
    handler: str,
    rows: Any,
    *,
    config: Config | str | Path | None = None,
    handlers: Iterable[Handler[Any]] = (),
    **options: Unpack[MapOptions],
) -> Any:
    """Send each row through a handler, and return the rows with their outcomes as more columns.

    `rows` is a pandas or Polars frame, or an iterable of dicts, and the result is of the same kind.
    Like `sluicegate run`, it starts a server and a worker of its own unless one is configured.
    """
    settings = config if isinstance(config, Config) else Config.load(config)
    given = tuple(handlers)
    if isinstance(rows, Iterator):  # A database's cursor may be read only in the caller's thread.
        rows = list(rows)

    async def work() -> Any:
        async with batch_server(settings.with_files(Path()), given) as server:
            return await _map(server, handler, rows, options)

    with rare_collections():
        return _in_a_thread(work)


async def map_with(client: Client, handler: str, rows: Any, options: MapOptions) -> Any:
    return await _map(await Server.describe(client, own=False), handler, rows, options)


async def _map(server: Server, key: str, rows: Any, options: MapOptions) -> Any:
    options = cast(MapOptions, {k: v for k, v in options.items() if v is not None})
    catalog, settings, path = server.client.catalog, _options(options), _state_path(key, options)
    if not (table := Frame(rows)).length:
        return table.joined([], [])
    source = TaskFile(
        None,
        key,
        catalog,
        log.warning,
        defaults={name: options.get(name) for name in ("tenant", "account", "priority")},
        columns=options.get("columns"),
        prompt=Prompt(options["prompt"]) if "prompt" in options else None,
        records=table.records(),
    )
    with open_state(path) as state, spooled(source) as spool:
        run = Run(catalog, key, spool, state, settings)
        with closing(run.plan) as plan, closing(_Notebook(run, options.get("progress"))) as host:
            if "name" not in options:  # An earlier frame with the same ids may be another table.
                plan.forget_outdated()
            run.forecast()  # It refuses a maximum that could not be kept.
            folder = path.with_suffix(".files")
            async with Downloads(folder, catalog, folder.as_posix()) as downloads:
                await run.carry_out(server, state, downloads, host)
            if run.spending and run.spending.stopped_at:
                log.warning("the batch has stopped at its max_usage")
            added = Columns(
                table.names, plan, state, files=folder.exists() or bool(state.lacking_files())
            )
            lines = joined(plan, state, Tally())
            return table.joined(added.names, [added.values(line) for line in lines])


def _options(given: MapOptions) -> Options:
    if unknown := given.keys() - MapOptions.__annotations__.keys():
        raise TypeError(f"map() got an unexpected keyword argument {min(unknown)!r}")
    for name, least in (("limit", 0), ("sample", 1), ("window", 1)):
        if type(count := given.get(name, least)) is not int or count < least:
            raise BadInput(f"{name} must be a whole number of at least {least}")
    for name, value in given.items():
        kind = MapOptions.__annotations__[name]
        if kind in (bool, str) and not isinstance(value, kind):
            raise BadInput(f"{name} must be a {kind.__name__}, and is {value!r:.40}")
    if "sample" in given and "limit" in given:
        raise BadInput("give sample or limit, not both")
    within = given.get("finish_within")
    return Options(
        Choice(given.get("sample", given.get("limit")), sample="sample" in given),
        parse_quantities(given["max_usage"]) if "max_usage" in given else {},
        retry_failed=given.get("retry_failed", False),
        may_pay_twice=given.get("may_pay_twice", False),
        # Without a name, an earlier call may have been for another table.
        dedupe=given.get("dedupe", None if "name" in given else False),
        task_per_row=given.get("task_per_row", False),
        batch_api=given.get("batch_api", False),
        finish_within=None if within is None else parse_duration(within),
        window=given.get("window"),
    )


def _state_path(handler: str, options: MapOptions) -> Path:
    if not _NAME.fullmatch(name := options.get("name", handler)):
        raise BadInput(
            f"name: {name!r} cannot name a file; give `name` letters, digits and hyphens"
        )
    folder = working_data(DEFAULT_DIRECTORY)
    try:
        DEFAULT_DIRECTORY.mkdir(mode=0o700, exist_ok=True)
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise BadInput(f"cannot keep the batch in {folder}: {error.strerror}") from None
    return folder / f"{name}.batch"


class _Notebook:
    """What a run has of a program, which cannot be asked anything."""

    worker = Worker

    def __init__(self, run: Run, progress: bool | None) -> None:
        watched = sys.stderr.isatty() or "ipykernel" in sys.modules
        self._shows = watched if progress is None else progress
        self._priced_units = list(run.handler.estimator.prices)
        self._width = 0

    def note(self, text: str) -> None:
        log.warning("%s", text)

    def show(self, standing: Standing) -> None:
        if self._shows:
            line = "".join(filter(str.isprintable, standing.line(self._priced_units)))
            print(f"\r{line:{self._width}}", end="", file=sys.stderr, flush=True)
            self._width = len(line)

    def sends_again(self, calls: int, usage: Usage) -> bool:
        cut_off = counted(calls, "call")
        log.warning("cut off, and perhaps billed: %s; may_pay_twice=True sends them again", cut_off)
        return False

    def close(self) -> None:
        if self._width:
            print(file=sys.stderr)


def _in_a_thread(work: Callable[[], Coroutine[Any, Any, T]]) -> T:
    """A notebook's own thread has a running event loop. An interrupt stops the work cleanly."""
    result: Future[T] = Future()
    started: Future[asyncio.Task[Any]] = Future()

    async def main() -> None:
        task = asyncio.current_task()
        assert task
        started.set_result(task)
        try:
            result.set_result(await work())
        except BaseException as error:
            result.set_exception(error)

    thread = threading.Thread(target=asyncio.run, args=[main()], name="sluicegate")
    thread.start()
    try:
        return result.result()
    except KeyboardInterrupt:
        started.result().get_loop().call_soon_threadsafe(started.result().cancel)
        raise
    finally:
        thread.join()
