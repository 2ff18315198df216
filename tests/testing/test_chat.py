"""The simulated provider's language model, as the presets and a plain client meet it."""

import asyncio
from collections import Counter

import httpx
import pytest

from sluicegate import (
    BadInput,
    Config,
    Context,
    Failed,
    ServerError,
    Stated,
    TaskSpec,
    Throttled,
)
from sluicegate.handlers.catalog import Catalog
from sluicegate.handlers.connections import http_client
from sluicegate.model.usage import total
from sluicegate.testing import until
from tests.handlers.stub import load, submit

LABEL = {"sentiment": ["good", "bad"], "topics": "list[str]", "more": {"age": "int | None"}}
both = pytest.mark.parametrize("preset", ["openai-chat", "anthropic-messages"])


@pytest.fixture
def post(provider):
    with httpx.Client(base_url=provider.url, trust_env=False, verify=False) as http:

        def call(path="/v1/chat/completions", key="k", **more):
            body = {"model": "m", "messages": [{"role": "user", "content": "Hi"}], **more}
            return http.post(path, json=body, headers={"Authorization": f"Bearer {key}"})

        yield call


@both
async def test_the_cost_of_a_faulty_job_is_the_providers_bill_to_the_last_digit(provider, preset):
    provider.chat.set(server_errors=0.05, broken_json=0.1, cached=0.6, cache_writes=0.1)
    provider.chat.set(reasoning_tokens=90, reasoning_apart=True)
    table = provider.chat_handler(preset, prompt="Rate: {review}", output=LABEL)
    catalog = Catalog(Config(handlers={"x": table}))
    handler, used, ends = catalog.handlers["x"], [], Counter()
    async with http_client(verify=False) as http:
        for number in range(300):
            params = {"review": "Good. " * number + "!"}
            try:
                answer = await submit(handler, params, Context("t", "t", http))
            except (ServerError, Throttled):
                ends["free"] += 1
                continue
            estimate = catalog.estimate(TaskSpec(handler="x", params=params))
            used.append(handler.estimator.used(answer.usage, estimate))
            ends[
                answer.code if isinstance(answer, Failed) else answer.result.data["sentiment"]
            ] += 1
    assert ends.keys() == {"good", "bad", "invalid_output", "free"}
    assert (spent := total(used)).pop("tasks") == len(provider.log.jobs)
    assert spent == {unit: provider.log.used(unit) for unit in spent}
    assert spent.keys() >= {"usd", "cached_input_tokens", "cache_write_tokens"}


@both
@pytest.mark.parametrize("mode", ["schema", "prompt"])
async def test_a_task_with_a_template_and_an_output_has_its_data(provider, deploy, preset, mode):
    provider.chat.set(cached=0.5)
    table = provider.chat_handler(preset, prompt="Rate: {review}", output=LABEL, output_mode=mode)
    client = await deploy({"handlers": {"label": table}})

    record = await (await client.submit("label", {"review": "Fine"})).wait()

    assert record.result["data"].keys() == LABEL.keys()
    assert record.usage["usd"] == provider.log.used("usd")


async def test_an_answer_is_the_tests_own_and_is_cut_off_at_max_tokens(provider, post):
    provider.chat.answer = lambda body: body["model"] * 40
    whole, cut = (post(max_tokens=n).json()["choices"][0] for n in (10, 9))
    assert (whole["finish_reason"], whole["message"]["content"]) == ("stop", "m" * 40)
    assert (cut["finish_reason"], cut["message"]["content"]) == ("length", "m" * 36)


def test_a_value_of_the_wrong_type_is_refused(provider, post):
    assert (post(temperature="0.2").status_code, provider.log.jobs) == (400, [])


async def test_a_call_stays_open_while_its_job_runs(provider, post):
    provider.job_seconds, provider.concurrency = None, 1
    call = asyncio.create_task(asyncio.to_thread(post))
    await until(lambda: provider.log.running)
    assert (post().status_code, call.done()) == (429, False)
    provider.finish()
    assert (await call).status_code == 200


def test_each_key_has_buckets_that_can_be_changed(provider, post):
    provider.chat.set(stated="2/day")
    assert [post(key=key).status_code for key in "aaab"] == [200, 200, 429, 200]
    assert 40_000 < int(post(key="a").headers["retry-after"]) <= 43_200
    assert httpx.post(f"{provider.url}/chat", json={"stated": "3/day"}, trust_env=False).is_success
    assert [post(key="a").status_code for _ in range(2)] == [200, 429]
    assert {entry.over_limit for entry in provider.log.over_limit} == {"tasks"}


async def test_a_bucket_refills(provider, post):
    provider.chat.set(hidden="1/100ms")
    await until(lambda: post() and len(provider.log.jobs) == 3)
    first, _, last = provider.log.jobs
    assert last.start - first.start > 0.1


@pytest.mark.parametrize(
    ("preset", "path", "unit", "taken"),
    [
        ("openai-chat", "/chat/completions", "tokens", 50),
        ("anthropic-messages", "/messages", "output_tokens", 10),
    ],
)
def test_the_headers_state_what_each_vendor_counts(provider, post, preset, path, unit, taken):
    provider.chat.set(stated=["10/s", f"100 {unit}/min"], hidden="5/s")
    stated = load(provider.chat_handler(preset)).limits_in(post(path, max_tokens=50).headers)
    assert stated == [Stated(600, 60, "tasks", 599), Stated(100, 60, unit, 100 - taken)]


def test_a_hidden_limit_shows_only_in_refusals(provider, post):
    provider.chat.set(hidden="1/day")
    replies = [post(), post()]
    assert [reply.status_code for reply in replies] == [200, 429]
    assert not [name for reply in replies for name in reply.headers if "ratelimit" in name]


def test_a_request_that_no_minute_has_room_for_is_too_large(provider, post):
    provider.chat.set(stated="100 tokens/min")
    assert "too large" in post(max_tokens=101).json()["error"]["message"]


async def test_another_program_empties_the_bucket(provider, post):
    provider.chat.set(stated="1000000 tokens/min", shared="1000000 tokens/s")
    await until(lambda: post(max_tokens=1).status_code == 429)
    assert provider.log.used("limited_tokens") < 500_000


@pytest.mark.parametrize("wrong", [{"stated": "5 pages/s"}, {"cached": 2}, {"rat": "1/s"}])
def test_a_wrong_setting_is_refused(provider, wrong):
    with pytest.raises(BadInput, match=min(wrong)):
        provider.chat.set(**wrong)
