"""Calls to a language model through the engine, judged by the provider's log and bill."""

from itertools import count

import pytest

from sluicegate import Status
from sluicegate.testing import Fault, until
from tests.tasks import all_succeed, nothing_is_held, settles, status_of, waits_for

LABEL = {"prompt": "Rate: {review}", "output": {"sentiment": ["good", "bad"]}}
both = pytest.mark.parametrize("preset", ["openai-chat", "anthropic-messages"])


def labelling(provider, preset="openai-chat", limits=None, **more):
    handler = provider.chat_handler(preset, **LABEL | more)
    return {"handlers": {"label": handler}, "providers": {"acme": limits or {}}}


async def reviews(client, number):
    return [await client.submit("label", {"review": f"Fine, {n}."}) for n in range(number)]


async def counted(client, unit):
    await nothing_is_held(client)
    [row] = await client.usage(by=["provider"])
    return row.usage[unit], row.estimated.get(unit, 0)


@both
async def test_a_faulty_model_needs_nobody_and_costs_what_the_provider_bills(
    deploy, provider, preset
):
    provider.chat.set(server_errors=0.1, broken_json=0.1, cached=0.5, reasoning_tokens=90)
    client = await deploy(labelling(provider, preset, reasks=5))

    records = [await task.wait() for task in await reviews(client, 40)]

    assert {record.result["data"]["sentiment"] for record in records} == {"good", "bad"}
    assert len(provider.log.submits) > len(provider.log.jobs) > 40
    assert sum(record.usage["usd"] for record in records) == provider.log.used("usd")
    assert await counted(client, "usd") == (provider.log.used("usd"), 0)


async def test_a_task_that_waits_to_ask_again_shows_what_it_has_paid(deploy, provider):
    provider.chat.answer = lambda _: "{"
    client = await deploy(labelling(provider, limits={"rate": "1/h"}))
    [task] = await reviews(client, 1)
    await until(lambda: provider.log.jobs)
    await waits_for(client, task, "rate")

    assert (await task.get()).usage["usd"] == provider.log.used("usd")


async def test_an_answer_that_never_fits_is_bought_three_times_and_the_last_is_kept(
    deploy, provider
):
    numbers = count(1)
    provider.chat.answer = lambda _: {"mood": next(numbers)}
    client = await deploy(labelling(provider))

    record = await (await reviews(client, 1))[0].wait()

    assert (record.status, record.error.code) == (Status.FAILED, "invalid_output")
    assert (record.result["text"], len(record.jobs)) == ('{"mood": 3}', 3)
    assert await counted(client, "tasks") == (3, 0)
    provider.chat.answer = None
    await all_succeed([await client.retry(record.id)])


async def test_a_call_that_the_server_keeps_failing_is_sent_again_five_times(deploy, provider):
    provider.on_submit.always(Fault.error(500))
    client = await deploy(labelling(provider))

    record = await (await reviews(client, 1))[0].wait()

    assert (record.error.code, record.usage, len(provider.log.submits)) == ("server_error", {}, 6)


async def test_a_call_whose_reply_is_always_lost_is_sent_once_more_and_counts_twice(
    deploy, provider
):
    provider.on_submit.always(Fault.dropped())
    client = await deploy(labelling(provider, on_unknown="resend"))

    record = await (await reviews(client, 1))[0].wait()

    assert (record.status, len(provider.log.jobs)) == (Status.SUBMIT_UNKNOWN, 2)
    assert record.usage["tasks"] == 2
    assert await counted(client, "tasks") == (2, 2)


@both
async def test_a_limit_in_the_headers_holds_with_no_rate_in_the_file(deploy, provider, preset):
    provider.chat.set(stated="6/min")
    client = await deploy(labelling(provider, preset))
    await all_succeed(await reviews(client, 1))

    *_, last = await reviews(client, 9)

    await settles(client, running=0)
    assert "6/min (stated by the provider" in (await waits_for(client, last, "rate")).message
    assert [limit.name for limit in (await status_of(client)).limits] == ["6/min"]
    provider.chat.set(stated="600/min")
    await all_succeed([last])
    assert provider.log.over_limit == []


async def test_a_report_that_cannot_be_true_leaves_the_estimate_and_says_so(deploy, provider):
    choice = {"message": {"content": '{"sentiment": "good"}'}, "finish_reason": "stop"}
    usage = {"prompt_tokens": 0, "completion_tokens": 0}
    provider.on_submit.inject(Fault.answer({"choices": [choice], "usage": usage}))
    client = await deploy(labelling(provider))

    record = await (await reviews(client, 1))[0].wait()

    assert (record.status, record.usage["output_tokens"]) == (Status.SUCCEEDED, 4096)
    assert "the estimate stands: it counts no input" in record.warning
