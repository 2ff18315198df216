"""However a batch ends, each call gets its own answer, and the usage is the bill."""

import json
import stat
from dataclasses import replace

import pytest

from sluicegate import Failed, NoResult, Running
from sluicegate.handlers.fetch import FetchFailed
from sluicegate.model.usage import total
from sluicegate.testing import Fault
from tests.handlers.batches.rig import NAME, OPENAI, replies
from tests.handlers.presets.protocols.chat import completion
from tests.handlers.stub import KEY


def holds_nothing(provider, preset):
    return not (provider.batches.files if preset == OPENAI else provider.batches.held)


def results(*lines):
    return Fault.answer(b"\n".join(json.dumps(line).encode() for line in lines))


def line(place, status=200, body=None):
    response = {"status_code": status, "body": body or completion(content="a")}
    return {"custom_id": f"{NAME}_{place}", "response": response}


async def test_each_call_has_its_own_answer_at_half_the_price(rig, provider, preset):
    provider.chat.set(cached=0.5, stated="1/min")
    ended = await rig.run(30)
    answers = rig.answers()
    assert (rig.fates(), [answer.call for answer in answers]) == (replies(30), [*range(30)])
    assert (ended.result, ended.warning) == ({"succeeded": 30}, None)
    assert ended.usage == total(answer.usage for answer in answers) | {"vendor_batches": 1}
    for unit in ("usd", "tokens", "cached_input_tokens"):
        assert ended.usage[unit] == provider.log.used(unit)
    assert (answers[0].outcome, answers[0].ending.usage) == ("answered", None)
    assert stat.S_IMODE(rig.files().answers.stat().st_mode) == 0o600
    assert holds_nothing(provider, preset)


async def test_a_repeated_poll_needs_only_the_answers(rig, provider):
    first = await rig.follow(job := await rig.submit())
    provider.down()
    rig.files().calls.unlink()
    again = await rig.poll(job)
    assert (again.result, again.usage) == (first.result, first.usage)


async def test_progress_comes_from_the_counts(rig, provider, preset):
    provider.batches.set(seconds=None)
    job = await rig.submit()
    provider.batches.advance(0.75)
    progress = 0.75 if preset == OPENAI else None
    assert await rig.poll(job) == Running(progress=progress, provider_status="in_progress")


@pytest.mark.parametrize("how", ["expired", "cancelled"])
async def test_finished_lines_are_kept_and_the_others_unused(rig, provider, preset, how):
    provider.batches.set(seconds=None)
    job = await rig.submit(5)
    if how == "expired":
        provider.batches.finish(0.4)
    else:
        provider.batches.advance(0.4)
    await rig.handler.cancel(job, rig.ctx)  # It is no error that a batch has ended.
    ended = await rig.follow(job)
    assert rig.fates() == [*replies(2), "unused", "unused", "unused"]
    assert (ended.usage["tasks"], ended.usage["usd"]) == (2, provider.log.used("usd"))
    assert (provider.batches.created[0].status, holds_nothing(provider, preset)) == (how, True)


async def test_a_line_missing_from_a_completed_batch_counts_by_its_estimate(rig, provider):
    provider.batches.set(missing=0.3)
    ended = await rig.run(20)
    lost = [answer for answer in rig.answers() if answer.outcome == "unknown"]
    assert 0 < len(lost) == 20 - len(provider.batches.created[0].lines)
    assert (lost[0].usage, lost[0].ending, ended.usage["tasks"]) == (rig.estimate, None, 20)
    assert "results lack this call" in lost[0].reason


@pytest.mark.parametrize(("lost", "fate"), [({3}, "unused"), ({0, 3}, "unknown")])
async def test_a_line_missing_from_an_expired_batch_is_unused_only_if_the_counts_agree(
    rig, provider, lost, fate
):
    provider.batches.set(seconds=None)
    job = await rig.submit(6)
    provider.batches.finish(0.5)
    [batch] = provider.batches.created
    batch.lines = [each for each in batch.lines if int(each.custom_id[-1]) not in lost]
    await rig.follow(job)
    usual = replies(3) + ["unused"] * 3
    assert rig.fates() == [fate if n in lost else usual[n] for n in range(6)]


async def test_repeated_unknown_and_unreadable_lines_change_nothing(rig, provider):
    provider.batches.set(repeated=1, unknown=1, unreadable=1)
    ended = await rig.run(5)
    assert (rig.fates(), ended.usage["usd"]) == (replies(5), provider.log.used("usd"))
    assert ended.warning == "10 lines of the results are unreadable or not ours"


async def test_results_that_cannot_be_read_at_all_are_asked_for_again(rig, provider):
    provider.batches.set(seconds=None)
    job = await rig.submit(3)
    provider.batches.finish()
    provider.batches.on_download.inject(Fault.answer(b"<html>Please sign in</html>"))
    assert isinstance(await rig.poll(job), NoResult)
    await rig.follow(job)
    assert rig.fates() == replies(3)


async def test_a_file_of_errors_does_not_stand_in_for_an_unreadable_output(openai, provider):
    provider.batches.set(seconds=None)
    job = await openai.submit(3)
    provider.batches.finish()
    [batch] = provider.batches.created
    batch.lines[0] = batch.lines[0]._replace(status=400, body={"error": {"message": "no"}})
    provider.batches.on_download.inject(Fault.answer(b""))

    assert isinstance(await openai.poll(job), NoResult)
    await openai.follow(job)
    assert openai.fates() == [*replies(2), "rejected"]


async def test_nor_do_the_lines_of_calls_that_have_expired(openai, provider):
    provider.batches.set(seconds=None)
    job = await openai.submit(4)
    provider.batches.finish(0.5)
    provider.batches.on_download.inject(Fault.answer(b""))

    assert isinstance(await openai.poll(job), NoResult)
    await openai.follow(job)
    assert openai.fates() == [*replies(2), "unused", "unused"]


async def test_of_a_repeated_id_the_first_success_counts(openai, provider):
    first, second = (line(0, body=completion(content=text)) for text in ("first", "second"))
    provider.batches.on_download.inject(results(line(0, 500), first, second, line(0, 429)))
    ended = await openai.run(1)
    assert (openai.fates(), ended.usage["tasks"]) == (["first"], 1)


async def test_lines_of_any_other_shape_are_ignored(openai, provider):
    odd = [[], 7, None, {"custom_id": 0}, line(1), line("00"), line(-1), line(0, "fine")]
    provider.batches.on_download.inject(results(*odd, line(0) | {"custom_id": None}, line(0)))
    ended = await openai.run(1)
    assert (openai.fates(), ended.warning.split()[0]) == (["a"], "9")


@pytest.mark.parametrize(
    ("status", "fate"),
    [(429, "throttled"), (500, "server_error"), (402, "account_rejected"), (400, "rejected")],
)
async def test_an_error_line_costs_nothing(rig, provider, status, fate):
    provider.batches.set(errors=0.5, error_status=status)
    ended = await rig.run(10)
    billed = len(provider.log.jobs)
    assert rig.kinds() == {"Re": billed, fate: 10 - billed}
    assert (ended.usage["tasks"], ended.usage["usd"]) == (billed, provider.log.used("usd"))
    answer = rig.answers()[rig.fates().index(fate)]
    assert f"simulated {status}" in (answer.reason or answer.ending.error.message)


async def test_an_answer_that_fails_is_billed_and_kept(rig, provider):
    ended = await rig.run([{"prompt": "a long row", "max_tokens": 1}])
    assert (rig.fates(), rig.answers()[0].ending.result["text"]) == (["truncated"], "Re: ")
    assert ended.usage["usd"] == provider.log.used("usd") > 0


async def test_odd_lines_touch_no_other(openai, provider):
    unreported = {k: v for k, v in completion(content=f"\ud83d {KEY}").items() if k != "usage"}
    deep = completion(content="a") | {"extra": json.loads("[" * 220 + "]" * 220)}
    provider.batches.on_download.inject(
        results(
            line(0, body=json.dumps(completion(content="as text"))),
            line(1, body=unreported),
            line(2, 504, {"error": "the gateway gave up"}),
            {"custom_id": f"{NAME}_3", "error": {"code": "request_failed", "message": KEY}},
            line(4, body=deep),
            {"custom_id": f"{NAME}_5", "error": {"message": "Error code: 400 - no"}},
        )
    )
    openai.catalog.credentials.learn("test", KEY)
    await openai.run(6)
    assert openai.fates()[:3] == ["as text", "? [redacted]", "unknown"]
    assert openai.fates()[3:] == ["server_error", "no_result", "rejected"]
    assert [a.usage for a in openai.answers()[1:4]] == [openai.estimate, openai.estimate, {}]
    assert KEY not in openai.files().answers.read_text()


async def test_a_full_queue_at_openai_throttles_every_call(openai, provider):
    provider.batches.set(queue_tokens=10)
    ended = await openai.run()
    assert (openai.fates(), provider.batches.files) == (["throttled"] * 4, {})
    counted = openai.handler.estimator.used(ended.usage, openai.estimate)
    assert counted == dict.fromkeys(openai.estimate, 0) | {"vendor_batches": 1}


@pytest.mark.parametrize(
    ("lines", "fates"), [([2], ["unused", "rejected", "unused"]), (None, ["rejected"] * 3)]
)
async def test_a_batch_that_fails_its_validation(openai, provider, lines, fates):
    provider.batches.set(seconds=None)
    job = await openai.submit([{}, *[{"prompt": "p"}] * 3])
    provider.batches.fail("model_not_found", lines)
    assert (await openai.follow(job)).usage["tasks"] == 0
    assert openai.fates() == ["invalid_request", *fates]
    assert "model_not_found" in openai.answers()[2].ending.error.message


async def test_nothing_is_deleted_until_the_answers_are_safe(rig, provider, preset):
    job = await rig.submit()
    provider.batches.on_download.inject(Fault.error(503))
    with pytest.raises(FetchFailed):
        await rig.poll(job)
    provider.batches.on_download.inject(Fault.error(404))
    assert isinstance(await rig.poll(job), NoResult)
    assert (rig.files().answers.exists(), holds_nothing(provider, preset)) == (False, False)
    provider.batches.on_delete.inject(Fault.error(503), times=2)
    assert (await rig.poll(job)).warning is None
    assert (rig.fates(), holds_nothing(provider, preset)) == (replies(4), True)


async def test_a_deletion_that_keeps_failing_is_a_warning(rig, provider, preset):
    provider.batches.on_delete.always(Fault.error(503))
    ended = await rig.follow(job := await rig.submit())
    assert (ended.result, "still has the batch's data" in ended.warning) == ({"succeeded": 4}, True)
    provider.calm()
    await rig.poll(job)
    assert holds_nothing(provider, preset)


async def test_another_origin_gets_no_key(make_rig, provider, serve):
    store, rig = serve({"GET /out": line(0)}), make_rig(OPENAI)
    provider.batches.on_download.inject(Fault.answer({}, 302, location=f"{store.url}/out"))
    await rig.run(1)
    assert (rig.fates(), store.requests[0].headers["Authorization"]) == (["a"], None)


async def test_a_batch_that_the_vendor_does_not_know_is_lost(rig):
    lost = await rig.poll(replace(await rig.submit(), id="other"))
    assert (type(lost), lost.code) == (Failed, "job_lost")
