"""What a selector is given, and the ready-made selectors."""

import hashlib
import itertools
import json
import math
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from sluicegate.model.records import TaskSpec


@dataclass(frozen=True)
class Candidate:
    """A handler that accepts the request, with the task that it would get and its load."""

    key: str
    provider: str
    available: bool
    """Nothing that the task needs is paused or stopped, and its provider's budget has room."""
    running: int = 0
    """The jobs and open direct calls of its provider."""
    waiting: int = 0
    """The tasks in its provider's line, with those that this client has just sent there."""
    concurrency: int | None = None
    """Its provider's limit on `running`."""
    task: TaskSpec = field(default_factory=lambda: TaskSpec(handler="none"), compare=False)
    """The task as it is stored if this candidate is chosen, with its tenant and other options."""

    @property
    def active(self) -> int:
        return self.running + self.waiting


Selector = Callable[[BaseModel, Sequence[Candidate]], Candidate]


def weighted(weights: Mapping[str, float] | None = None) -> Selector:
    """A selector that picks at random by handler key.

    A handler that is not listed has weight 1. One with weight 0 only stands in for the others.
    """

    def select(request: BaseModel, candidates: Sequence[Candidate]) -> Candidate:
        usable = _usable(candidates)
        shares = [(weights or {}).get(candidate.key, 1) for candidate in usable]
        return random.choices(usable, shares if any(shares) else None)[0]

    return select


def round_robin() -> Selector:
    """A selector that takes the handlers in turn."""
    turns = itertools.count()
    last_turn: dict[str, int] = {}

    def select(request: BaseModel, candidates: Sequence[Candidate]) -> Candidate:
        # A counter alone would skip handlers whenever the candidates differ between requests.
        chosen = min(_usable(candidates), key=lambda candidate: last_turn.get(candidate.key, -1))
        last_turn[chosen.key] = next(turns)
        return chosen

    return select


def least_active() -> Selector:
    """A selector that picks the provider with the fewest tasks running or waiting.

    Where every provider has a concurrency, the tasks are counted for each of its slots.
    """

    def select(request: BaseModel, candidates: Sequence[Candidate]) -> Candidate:
        usable = _usable(candidates)
        by_slot = all(candidate.concurrency is not None for candidate in usable)

        def load(candidate: Candidate) -> float:
            slots = candidate.concurrency if by_slot else 1
            return math.inf if candidate.concurrency == 0 else candidate.active / (slots or 1)

        # Ties are broken at random, or clients that start together would all choose alike.
        return min(random.sample(usable, len(usable)), key=load)

    return select


def consistent_hash(key: Callable[[TaskSpec], object] | None = None) -> Selector:
    """A selector that gives tasks with the same key to the same handler, in every process.

    `key` returns any JSON value. By default it is the tenant, or without one the parameters. When
    a handler comes or goes, only the keys that it gains or had are moved.
    """

    def select(request: BaseModel, candidates: Sequence[Candidate]) -> Candidate:
        task = candidates[0].task
        value = to_jsonable_python(key(task) if key else task.tenant or request)

        def score(candidate: Candidate) -> bytes:
            pair = json.dumps([value, candidate.key], sort_keys=True)
            return hashlib.sha256(pair.encode()).digest()

        return max(_usable(candidates), key=score)

    return select


def _usable(candidates: Sequence[Candidate]) -> Sequence[Candidate]:
    """Those that are available. If none is, the task has to wait for one of them anyway."""
    return [candidate for candidate in candidates if candidate.available] or candidates
