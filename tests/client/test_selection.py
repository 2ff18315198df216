"""Choosing a handler by the request's type."""

import asyncio
from collections import Counter

import pytest
from pydantic import BaseModel

from sluicegate import (
    Candidate,
    Handler,
    InvalidTask,
    Succeeded,
    TaskSpec,
    consistent_hash,
    least_active,
    round_robin,
    weighted,
)
from tests.tasks import settles


class Scan(BaseModel):
    pages: int = 1


class ColourScan(Scan):
    pass


class Reader(Handler[Scan]):
    def __init__(self, key, most_pages=100):
        self.key, self.most_pages = key, most_pages

    def check(self, params):
        if params.pages > self.most_pages:
            raise InvalidTask("too many pages")

    async def submit(self, params, ctx):
        return Succeeded(self.key)


async def chosen(client, request, **options):
    return (await (await client.submit(request, **options)).get()).handler


async def test_the_exact_type_decides(deploy):
    client = await deploy("", [Reader("a")], worker=False)
    assert await chosen(client, Scan()) == "a"
    with pytest.raises(InvalidTask, match="no handler takes a ColourScan"):
        await client.submit(ColourScan())

    client = await deploy("", [Reader("a"), Reader("b")], worker=False)
    with pytest.raises(InvalidTask, match="several handlers take a Scan: a, b"):
        await client.submit(Scan())


async def test_the_weighted_selector_passes_over_what_cannot_serve(deploy):
    handlers = [Reader("main", most_pages=10), Reader("spare")]
    client = await deploy("", handlers, selector=weighted({"spare": 0}))
    assert await chosen(client, Scan(), id="first") == "main"
    assert await chosen(client, Scan(pages=50)) == "spare"

    await client.pause("main")

    assert await chosen(client, Scan()) == "spare"
    assert await chosen(client, Scan(), id="first") == "main"
    assert (await (await client.submit("main", Scan())).get()).handler == "main"


def test_weights_set_the_shares():
    select = weighted({"a": 9})
    candidates = [Candidate(key, key, available=True) for key in "ab"]
    shares = Counter(select(Scan(), candidates).key for _ in range(5000))
    assert 4300 < shares["a"] < 4700  # nine standard deviations either way


def offer(keys, *, down="", **options):
    return [
        Candidate(key, key, key not in down, task=TaskSpec(handler=key, **options)) for key in keys
    ]


@pytest.mark.parametrize("make", [weighted, round_robin, least_active, consistent_hash])
def test_every_selector_passes_over_the_unavailable_unless_all_are(make):
    select = make()
    assert {select(Scan(pages=n), offer("abc", down="ac")).key for n in range(20)} == {"b"}
    assert select(Scan(), offer("ab", down="ab")).key in "ab"


def test_round_robin_keeps_its_turns_among_other_requests():
    select = round_robin()
    turns = [select(Scan(), offer(keys)).key for keys in ["abc", "xy"] * 4]
    assert "".join(turns) == "axbycxay"


def test_least_active_counts_by_slot_where_all_have_slots():
    def pick(*loads):
        candidates = [Candidate(str(n), "p", True, *load) for n, load in enumerate(loads)]
        return int(least_active()(Scan(), candidates).key)

    assert pick((2, 0, 2), (5, 0, 50)) == 1
    assert pick((2, 0, 2), (5, 0, None)) == 0
    assert pick((0, 0, 0), (5, 9, None)) == 1


def test_consistent_hash_moves_only_the_keys_of_a_handler_that_left():
    def homes(keys):
        return [consistent_hash()(Scan(pages=n), offer(keys)).key for n in range(300)]

    before, after = homes("abc"), homes("ba")
    assert min(Counter(before).values()) > 70
    assert all(old in (new, "c") for old, new in zip(before, after, strict=True))


def test_consistent_hash_goes_by_the_tenant_or_by_a_key_of_ones_own():
    by_tenant, by_chat = consistent_hash(), consistent_hash(lambda task: task.metadata["chat"])
    assert len({by_tenant(Scan(pages=n), offer("abc", tenant="t")).key for n in range(20)}) == 1
    tasks = (offer("abc", tenant=f"t{n}", metadata={"chat": 7}) for n in range(20))
    assert len({by_chat(Scan(), candidates).key for candidates in tasks}) == 1


async def test_a_selector_sees_the_options_and_the_load(deploy):
    seen = []

    def select(request, candidates):
        seen.extend(candidates)
        return candidates[0]

    config = {"providers": {"a": {"concurrency": 0}}}
    client = await deploy(config, [Reader("a"), Reader("b")], selector=select)
    await client.submit("a", Scan())
    await settles(client, "a", waiting=1)

    await client.submit(Scan(), tenant="t1", priority=3)

    assert [(c.key, c.waiting, c.concurrency) for c in seen] == [("a", 1, 0), ("b", 0, None)]
    assert {(c.task.tenant, c.task.priority) for c in seen} == {("t1", 3)}


async def test_least_active_spreads_a_burst(deploy):
    client = await deploy("", [Reader(key) for key in "abc"], selector=least_active())
    await client.status()
    handlers = await asyncio.gather(*(chosen(client, Scan()) for _ in range(12)))
    assert Counter(handlers) == {"a": 4, "b": 4, "c": 4}


async def test_a_provider_whose_budget_is_spent_is_passed_over(deploy):
    config = {"providers": {"main": {"budget": "1/month"}}}
    client = await deploy(
        config, [Reader("main"), Reader("spare")], selector=weighted({"spare": 0})
    )
    await (await client.submit("main", Scan())).wait()
    assert await chosen(client, Scan()) == "spare"
