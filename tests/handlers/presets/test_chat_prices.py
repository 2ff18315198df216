"""What a call to a language model is counted as, whichever way its server reports it."""

from decimal import Decimal

import pytest

from sluicegate import ConfigError, InvalidTask, TaskSpec
from tests.handlers.presets.peer import ANTHROPIC, OPENAI, catalog_of, estimate
from tests.handlers.presets.protocols.chat import completion, message

FULL = {"per": 1_000_000, "input_tokens": 0.4, "output_tokens": 1.6}
CACHED = FULL | {"cached_input_tokens": 0.1, "cache_write_tokens": 0.5}


def report(sent, written, total=None, **more):
    usage = {"prompt_tokens": sent, "completion_tokens": written, "total_tokens": total, **more}
    return completion(content="a") | {"usage": usage}


def reasoning(tokens):
    return {"completion_tokens_details": {"reasoning_tokens": tokens}}


def cost(preset, price, answer, **params):
    catalog = catalog_of(preset, {"prices": {"usd": price}})
    estimated = catalog.estimate(TaskSpec(handler="x", params={"prompt": "p", **params}))
    return catalog.handlers["x"].estimator.used(answer.usage, estimated)["usd"]


@pytest.mark.parametrize(
    "reply",
    [
        report(20, 910, 930, **reasoning(900)),
        report(20, 10, 930, **reasoning(900)),
        report(20, 10, 930),
        report(20, 10, 30, **reasoning(900)),
        report(20, 10, reasoning_tokens=900),
        report("20", 910.0, 0),
    ],
    ids=["inside", "beside", "in the total", "outside the total", "no total", "other types"],
)
async def test_reasoning_is_output_wherever_it_is_reported(ask, reply):
    answer = await ask(OPENAI, reply)
    assert answer.usage == {"input_tokens": 20, "output_tokens": 910, "tokens": 930}


@pytest.mark.parametrize(
    "cached",
    [
        {"prompt_tokens_details": {"cached_tokens": 9000}},
        {"prompt_cache_hit_tokens": 9000, "prompt_tokens_details": None},
    ],
)
async def test_cached_input_has_its_own_price_or_else_the_full_one(ask, cached):
    answer = await ask(OPENAI, report(10_000, 100, 10_100, **cached))
    assert (answer.usage["input_tokens"], answer.usage["cached_input_tokens"]) == (10_000, 9000)
    assert cost(OPENAI, CACHED, answer) == Decimal("0.00146")
    assert cost(OPENAI, FULL, answer) == Decimal("0.00416")


async def test_anthropic_reports_cache_reads_and_writes_beside_the_input(ask):
    cached = {"cache_read_input_tokens": 9000, "cache_creation_input_tokens": 900}
    usage = {"input_tokens": 100, "output_tokens": 100, **cached}
    answer = await ask(ANTHROPIC, message("a", usage=usage))
    assert (answer.usage["input_tokens"], answer.usage["tokens"]) == (10_000, 10_100)
    assert cost(ANTHROPIC, CACHED, answer) == Decimal("0.00155")

    own = {"usage": {"input_tokens": "body.usage.input_tokens"}}
    answer = await ask(ANTHROPIC, message("a", usage=usage), call=own)
    assert answer.usage == {"input_tokens": 100, "output_tokens": 100, "tokens": 200}


def test_the_estimate_has_the_full_price_and_can_be_limited():
    catalog = catalog_of(OPENAI, {"prices": {"usd": CACHED}})
    _, cached = catalog.check_and_estimate(TaskSpec(handler="x", params={"prompt": "p"}))
    assert cached.usage == estimate(OPENAI, {"prices": {"usd": FULL}}, prompt="p")
    assert "usd" not in cached.lacking


def test_an_estimate_that_leaves_out_a_priced_unit_says_so():
    table = {"units": ["searches"], "prices": {"usd": FULL | {"searches": 10_000}}}
    spec = TaskSpec(handler="x", params={"prompt": "p"})
    [caveat] = catalog_of(OPENAI, table).check_and_estimate(spec)[1].caveats
    assert "usd leaves out searches" in caveat


@pytest.mark.parametrize(
    ("reply", "why"),
    [
        (report(0, 0, 0), "no input"),
        (report(20, 0, 20), "no output"),
        (report(20, 10, 25), "total of 25"),
        (report(20, -1, 19), "output_tokens is not a count"),
        (report(20, 10, 30, prompt_cache_hit_tokens=21), "21 cached tokens"),
    ],
)
async def test_a_report_that_cannot_be_true_leaves_the_estimate(ask, reply, why):
    answer = await ask(OPENAI, reply)
    assert (answer.result.text, answer.usage) == ("a", {})
    assert why in answer.warning


def test_prices_hold_only_for_the_default_model():
    priced = {"prices": {"usd": FULL}}
    assert estimate(OPENAI, priced, prompt="p", model="m")["usd"]
    assert estimate(OPENAI, prompt="p", model="dear")["tokens"]
    with pytest.raises(InvalidTask, match="those of the model 'm'; give 'dear' a handler"):
        estimate(OPENAI, priced, prompt="p", model="dear")


def test_prices_are_those_of_one_service_tier():
    flex = {"prices": {"usd": FULL}, "defaults": {"model": "m", "service_tier": "flex"}}
    assert estimate(OPENAI, flex, prompt="p", service_tier="flex")["usd"]
    for table, tier in ((flex, "default"), ({"prices": {"usd": FULL}}, "priority")):
        with pytest.raises(InvalidTask, match="those of the service tier"):
            estimate(OPENAI, table, prompt="p", service_tier=tier)


@pytest.mark.parametrize(
    "field", [{"n": 2}, {"reasoning_effort": "low"}, {"response_format": {"type": "json_object"}}]
)
def test_anthropic_refuses_what_only_openai_takes_so_that_no_task_falls_back_with_it(field):
    assert estimate(OPENAI, prompt="p", **field)
    with pytest.raises(InvalidTask, match="Anthropic's API has no"):
        estimate(ANTHROPIC, prompt="p", **field)


@pytest.mark.parametrize("price", [FULL | {"per": 0}, {"per": 1000}])
def test_a_price_needs_a_unit_and_a_quantity(price):
    with pytest.raises(ConfigError, match="price"):
        catalog_of(OPENAI, {"prices": {"usd": price}})


def test_openai_counts_the_larger_of_the_input_and_max_tokens():
    short = estimate(OPENAI, prompt="word " * 80, max_tokens=200)
    long = estimate(OPENAI, prompt="word " * 800, max_tokens=200)
    assert (short["tokens"], 1000 <= long["tokens"] < 1020) == (200, True)
    other = estimate(OPENAI, {"base_url": "http://127.0.0.1"}, prompt="word " * 80, max_tokens=200)
    assert other["tokens"] == short["input_tokens"] + 200


def test_a_price_for_all_tokens_covers_both_kinds_where_a_rate_counts_the_larger():
    usage = estimate(
        OPENAI, {"prices": {"usd": {"tokens": 1}}}, prompt="word " * 80, max_tokens=200
    )
    assert (usage["tokens"], usage["usd"]) == (200, usage["input_tokens"] + 200)


async def test_a_cache_write_is_estimated_until_the_report_shows_none(ask):
    marked = {"cache_control": {"type": "ephemeral"}}
    priced = {"prices": {"usd": CACHED}}
    plain, dear = (estimate(ANTHROPIC, priced, prompt="p", **more) for more in ({}, marked))
    assert dear["usd"] > plain["usd"]
    assert cost(ANTHROPIC, CACHED, await ask(ANTHROPIC, message("a")), **marked) == Decimal(
        "128e-7"
    )


@pytest.mark.parametrize("preset", ["dashscope-video", "gitee-video"])
def test_prices_are_also_those_of_a_model_that_a_preset_chooses(preset):
    priced = {"prices": {"usd": {"tasks": 1}}, "defaults": {}}
    assert estimate(preset, priced, prompt="p")["usd"] == 1
    with pytest.raises(InvalidTask, match="give 'dear' a handler of its own"):
        estimate(preset, priced, prompt="p", model="dear")


def test_replicates_prices_are_those_of_one_version():
    priced = {"prices": {"usd": {"tasks": 1}}, "defaults": {"version": "cheap"}}
    assert estimate("replicate", priced, input={})["usd"] == 1
    with pytest.raises(InvalidTask, match="the version 'cheap'; give 'dear' a handler"):
        estimate("replicate", priced, input={}, version="dear")
    open_to_tenants = {"tenants": {"params": ["version"], "results": ["url"]}}
    with pytest.raises(ConfigError, match="those of one version"):
        catalog_of("replicate", priced | open_to_tenants)


def test_a_list_of_one_type_is_not_taken_for_a_choice():
    with pytest.raises(ConfigError, match=r'write "list\[str\]"'):
        catalog_of(OPENAI, {"output": {"topics": ["str"]}})
