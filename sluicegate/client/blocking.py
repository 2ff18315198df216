"""The client for code without an event loop: Django, Celery, scripts.

Each method is one line that names the async method, from which it takes its signature and its
documentation, for type checkers too.
"""

import asyncio
import builtins
import functools
import inspect
import itertools
import threading
from collections import deque
from collections.abc import (
    AsyncIterable,
    AsyncIterator,
    Awaitable,
    Callable,
    Coroutine,
    Iterable,
    Iterator,
)
from typing import Any, Concatenate, Generic, ParamSpec, Protocol, Self, TypeVar, cast, overload

import temporalio.client

from sluicegate import handlers
from sluicegate.client.client import Client
from sluicegate.client.task import Task
from sluicegate.client.tenant import TenantClient
from sluicegate.model.config import Config
from sluicegate.model.records import TaskSpec

P = ParamSpec("P")
T = TypeVar("T")
R_co = TypeVar("R_co", covariant=True)


class _Method(Protocol[P, R_co]):
    """How a type checker sees a method."""

    def __get__(self, instance: object, owner: type, /) -> Callable[P, R_co]: ...


@overload
def _blocking(
    method: Callable[Concatenate[Any, P], TenantClient],
) -> _Method[P, "BlockingTenantClient"]: ...
@overload
def _blocking(method: Callable[Concatenate[Any, P], Awaitable[T]]) -> _Method[P, T]: ...
@overload
def _blocking(
    method: Callable[Concatenate[Any, P], AsyncIterator[T]],
) -> _Method[P, Iterator[T]]: ...
def _blocking(method: Callable[..., Any]) -> Any:
    """The method without `await`. An async iterator becomes a plain one."""

    @functools.wraps(method)
    def call(self: "_Blocking[Any]", *args: Any, **kwargs: Any) -> Any:
        # A generator belongs to the caller's thread, and may call this client.
        args = tuple([*each] if isinstance(each, Iterator) else each for each in args)
        return self._adapt(method(self._target, *args, **kwargs))

    return call


def _completed(
    method: Callable[Concatenate[Any, P], AsyncIterator[T]],
) -> _Method[P, builtins.list[T]]:
    """For an iterator that changes tasks: a caller who ignored it would change none."""

    @functools.wraps(method)
    def call(self: "_Blocking[Any]", *args: Any, **kwargs: Any) -> Any:
        return _listed(method.__name__, self._adapt(method(self._target, *args, **kwargs)))

    return cast("_Method[P, builtins.list[T]]", call)


def _listed(name: str, items: Iterator[T]) -> builtins.list[T]:
    """Whatever interrupts this takes along the list so far, as `done`."""
    done: builtins.list[T] = []
    try:
        done.extend(items)
    except BaseException as error:  # also Ctrl-C, or a fault in the caller's own iterator
        vars(error)["done"] = done
        error.add_note(f"{name} had done {len(done):,} tasks, listed in `done`.")
        raise
    return done


# These two differ only in their types. As overloads, they would make some results `Any`.


def _task(
    method: Callable[Concatenate[Any, P], Awaitable[Task] | Task],
) -> _Method[P, "BlockingTask"]:
    return cast("_Method[P, BlockingTask]", _blocking(cast(Any, method)))


def _tasks(
    method: Callable[Concatenate[Any, P], AsyncIterator[Task]],
) -> _Method[P, builtins.list["BlockingTask"]]:
    return cast("_Method[P, builtins.list[BlockingTask]]", _completed(method))


def _connecting(connect: Callable[P, Coroutine[Any, Any, Client]]) -> _Method[P, "BlockingClient"]:
    def call(cls: type["BlockingClient"], /, *args: P.args, **kwargs: P.kwargs) -> "BlockingClient":
        loop = asyncio.new_event_loop()
        threading.Thread(target=_serve, args=[loop], name="sluicegate", daemon=True).start()
        try:
            return cls(_run(connect(*args, **kwargs), loop), loop)
        except BaseException:
            loop.call_soon_threadsafe(loop.stop)
            raise

    return cast("_Method[P, BlockingClient]", classmethod(call))


class _Blocking(Generic[T]):
    """Stands in for an object, and runs its coroutines on a loop in another thread."""

    def __init__(self, target: T, loop: asyncio.AbstractEventLoop) -> None:
        self._target = target
        self._loop = loop

    def __repr__(self) -> str:
        return repr(self._target)

    def _adapt(self, value: object) -> Any:
        if inspect.isawaitable(value):
            return self._adapt(_run(value, self._loop))
        if isinstance(value, AsyncIterator):
            return self._iterate(value)
        if isinstance(value, TenantClient):
            return BlockingTenantClient(value, self._loop)
        return BlockingTask(value, self._loop) if isinstance(value, Task) else value

    def _iterate(self, items: AsyncIterator[object]) -> Iterator[Any]:
        while (item := _run(anext(items, None), self._loop)) is not None:
            yield self._adapt(item)


class BlockingTask(_Blocking[Task]):
    """`Task` without `await`."""

    @property
    def id(self) -> str:
        return self._target.id

    @property
    def created(self) -> bool:
        return self._target.created

    get = _blocking(Task.get)
    wait = _blocking(Task.wait)
    watch = _blocking(Task.watch)
    cancel = _blocking(Task.cancel)
    pause = _blocking(Task.pause)
    resume = _blocking(Task.resume)
    files = _blocking(Task.files)
    open = _blocking(Task.open)
    save = _blocking(Task.save)


class BlockingTenantClient(_Blocking[TenantClient]):
    """`TenantClient` without `await`."""

    @property
    def tenant(self) -> str:
        return self._target.tenant

    submit = _task(TenantClient.submit)
    upload = _blocking(TenantClient.upload)
    delete_uploads = _blocking(TenantClient.delete_uploads)
    task = _task(TenantClient.task)
    get = _blocking(TenantClient.get)
    cancel = _blocking(TenantClient.cancel)
    retry = _task(TenantClient.retry)
    erase = _blocking(TenantClient.erase)
    erase_many = _completed(TenantClient.erase_many)
    why = _blocking(TenantClient.why)
    list = _blocking(TenantClient.list)
    page = _blocking(TenantClient.page)
    count = _blocking(TenantClient.count)
    usage = _blocking(TenantClient.usage)
    budgets = _blocking(TenantClient.budgets)


class BlockingClient(_Blocking[Client]):
    """`Client` without `await`. Threads may share one, but forked processes may not."""

    connect = _connecting(Client.connect)

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def config(self) -> Config:
        return self._target.config

    @property
    def catalog(self) -> "handlers.Catalog":
        return self._target.catalog

    @property
    def temporal(self) -> temporalio.client.Client:
        return self._target.temporal

    def submit_many(
        self, specs: Iterable[TaskSpec] | AsyncIterable[TaskSpec]
    ) -> builtins.list[BlockingTask]:
        """Create tasks in order, as they are iterated, and no faster than workers take them up."""
        if isinstance(specs, AsyncIterable):
            return _listed("submit_many", self._adapt(self._target.submit_many(specs)))
        handed = deque[TaskSpec]()
        tasks = self._adapt(self._target.submit_many(handed.pop() for _ in itertools.count()))

        def submit(spec: TaskSpec) -> BlockingTask:
            """Each is taken in this thread, since a generator of them may call this client."""
            handed.append(spec)
            return cast(BlockingTask, next(tasks))

        return _listed("submit_many", map(submit, specs))

    for_tenant = _blocking(Client.for_tenant)
    submit = _task(Client.submit)
    upload = _blocking(Client.upload)
    delete_uploads = _blocking(Client.delete_uploads)
    task = _task(Client.task)
    get = _blocking(Client.get)
    cancel = _blocking(Client.cancel)
    map = _blocking(Client.map)
    why = _blocking(Client.why)
    change = _blocking(Client.change)
    retry = _task(Client.retry)
    resolve = _task(Client.resolve)
    erase = _blocking(Client.erase)
    callback = _blocking(Client.callback)

    list = _blocking(Client.list)
    page = _blocking(Client.page)
    count = _blocking(Client.count)
    preview = _blocking(Client.preview)
    apply = _completed(Client.apply)
    cancel_many = _completed(Client.cancel_many)
    change_many = _completed(Client.change_many)
    retry_many = _tasks(Client.retry_many)
    resolve_many = _tasks(Client.resolve_many)
    erase_many = _completed(Client.erase_many)

    status = _blocking(Client.status)
    usage = _blocking(Client.usage)
    changes = _blocking(Client.changes)
    pause = _blocking(Client.pause)
    resume = _blocking(Client.resume)
    limit_rate = _blocking(Client.limit_rate)
    limit_concurrency = _blocking(Client.limit_concurrency)
    limit_account = _blocking(Client.limit_account)
    limit_tenant = _blocking(Client.limit_tenant)
    limit_budget = _blocking(Client.limit_budget)
    set_tenants = _blocking(Client.set_tenants)
    control = _blocking(Client.control)


def _serve(loop: asyncio.AbstractEventLoop) -> None:
    loop.run_forever()
    loop.close()


def _run(work: Awaitable[T], loop: asyncio.AbstractEventLoop) -> T:
    async def wrapper() -> T:
        return await work

    future = asyncio.run_coroutine_threadsafe(wrapper(), loop)
    try:
        return future.result()
    finally:
        future.cancel()  # after Ctrl-C
