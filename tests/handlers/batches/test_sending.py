"""From a file of calls to one batch, and never a second."""

import base64
import json
import sys
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest

from sluicegate import AccountRejected, ConfigError, File, InvalidTask, Throttled
from sluicegate.handlers.batches import batch_handler, discounted, handler
from sluicegate.handlers.catalog import Catalog
from sluicegate.handlers.contract import NotSent
from sluicegate.handlers.folder import Folder
from sluicegate.handlers.http.replies import UnexpectedReply
from sluicegate.model.config import Config
from sluicegate.testing import Fault
from tests.handlers.batches.rig import ANTHROPIC, NAME, OPENAI, replies
from tests.handlers.stub import KEY, acme, load, submit


def uploads(provider):
    return [r for r in provider.batches.requests if r.params["request"] == "POST /files"]


async def test_a_line_is_what_the_direct_call_would_be(make_rig, preset, provider, ctx):
    rig = make_rig(preset, defaults={"model": "m", "system": "Be brief."}, output={"a": "str"})
    await submit(rig.direct, row := {"prompt": "Ünï\ncode", "max_tokens": 9}, ctx)
    await rig.run([row])
    direct, batched = provider.log.jobs
    assert (batched.params, batched.reference) == (direct.params, f"{NAME}_0")
    assert batched.usage["usd"] * 2 == direct.usage["usd"]
    assert {request.api_key for request in provider.batches.requests} == {KEY}


async def test_a_hook_runs_for_each_call_and_a_local_file_is_sent(
    make_rig, preset, provider, tmp_path, monkeypatch
):
    def hook(params, ctx):
        return params.model_copy(update={"prompt": f"{ctx.task_id} {ctx.idempotency_key}"})

    monkeypatch.setattr(sys.modules[__name__], "hook", hook, raising=False)
    (tmp_path / "a.png").write_bytes(picture := b"\x89PNG" + bytes(range(256)))
    file = Folder(tmp_path).attach(File(path="a.png"), ()).model_dump()
    rig = make_rig(preset, prepare=f"{__name__}:hook")
    await rig.run([{"prompt": "p"}, {"prompt": "p", "file": file}])
    assert rig.fates()[0] == "Re: r0 k0"
    assert base64.b64encode(picture).decode() in json.dumps(provider.log.jobs[1].params)


async def test_an_issued_key_is_renewed_for_each_step(make_rig, preset, provider, monkeypatch):
    monkeypatch.setattr(sys.modules[__name__], "issue", provider.issue_key, raising=False)
    rig = make_rig(preset, credential=f"{__name__}:issue")
    await rig.run(name="first")
    provider.expire_keys()
    if preset == ANTHROPIC:  # Its first request is the billed one, which is never repeated.
        with pytest.raises(NotSent, match="being renewed"):
            await rig.submit()
    job = await rig.submit()
    provider.expire_keys()
    await rig.follow(job)
    assert rig.fates() == replies(4)


async def test_a_call_that_cannot_be_built_is_left_out(rig, provider, monkeypatch):
    monkeypatch.setattr(handler, "MOST_BYTES", 5000)
    rows = [{}, {"prompt": "row 0"}, {"prompt": "p", "stream": True}, {"prompt": "x" * 5000}]
    ended = await rig.run([*rows, {"prompt": "row 1"}])
    bad = "invalid_request"
    assert rig.fates() == [bad, "Re: row 0", bad, bad, "Re: row 1"]
    assert "cannot be streamed" in rig.answers()[2].ending.error.message
    assert (ended.usage["tasks"], len(provider.batches.created[0].requests)) == (2, 2)
    assert sorted(path.name for path in rig.files().folder.iterdir()) == [
        "answers",
        "calls",
        "unsent",
    ]


async def test_nothing_is_sent_if_no_call_can_be(rig, provider):
    ended = await rig.submit([{}, {}])
    assert (ended.result, ended.usage) == ({"failed": 2}, {"tasks": 0, "vendor_batches": 1})
    assert not provider.batches.requests


@pytest.mark.parametrize("cap", ["bytes", "calls"])
async def test_too_much_for_one_batch_fails_before_any_request(rig, provider, monkeypatch, cap):
    spec = rig.write(20)
    if cap == "bytes":
        monkeypatch.setattr(handler, "MOST_BYTES", 2000)
    else:
        rig.handler.inner.most_calls = 19
    failed = await rig.handler.prepare(rig.handler.params_model(**spec.params), rig.ctx)
    assert (failed.code, failed.usage, provider.batches.requests) == ("too_many_calls", None, [])


async def test_a_worker_with_another_storage_says_so(rig):
    spec = rig.write()
    rig.files().calls.unlink()
    with pytest.raises(InvalidTask, match="must share one `storage`"):
        await submit(rig.handler, spec.params, rig.ctx)


@pytest.mark.parametrize("name", ["../x", "a_b", "", "a" * 41, "a\n"])
async def test_a_name_is_letters_digits_and_hyphens(rig, name):
    rig.write()
    with pytest.raises(ValueError, match="should match pattern"):
        await submit(rig.handler, {"file": name}, rig.ctx)


async def test_answered_calls_are_not_sent_again(rig, provider):
    await rig.run()
    with pytest.raises(InvalidTask, match="answered already"):
        await rig.submit()
    assert len(provider.batches.created) == 1


@pytest.mark.parametrize(
    ("fault", "raised"),
    [
        (Fault.throttled(), Throttled),
        (Fault.error(401), AccountRejected),
        (
            Fault.answer({"error": {"message": "Your credit balance is too low"}}, 400),
            AccountRejected,
        ),
        # Unlike a direct call's, these leave the outcome unknown.
        (Fault.error(500), UnexpectedReply),
        (Fault.error(503), UnexpectedReply),
        (Fault.garbage(), UnexpectedReply),
        (Fault.answer({}, 307, location="/batches"), UnexpectedReply),
    ],
)
async def test_what_a_failed_create_means(rig, provider, fault, raised):
    provider.batches.on_create.inject(fault)
    with pytest.raises(raised):
        await rig.submit()


@pytest.mark.parametrize(
    ("status", "code", "words"),
    [(400, None, "refused"), (404, None, "no batch API"), (413, "too_many_calls", "too large")],
)
async def test_a_rejected_create_leaves_nothing(rig, provider, status, code, words):
    provider.batches.on_create.inject(Fault.error(status))
    failed = await rig.submit()
    assert (failed.code, failed.usage, provider.batches.files) == (code, None, {})
    assert words in failed.message


async def test_a_full_queue_at_anthropic_is_a_throttle(anthropic, provider):
    provider.batches.set(queue_requests=3)
    with pytest.raises(Throttled):
        await anthropic.submit(4)
    assert not provider.batches.created


async def test_a_full_queue_that_is_told_at_once_is_a_throttle(openai, provider):
    provider.batches.on_create.inject(
        Fault.answer({"error": {"code": "token_limit_exceeded"}}, 400)
    )
    with pytest.raises(Throttled):
        await openai.submit()


async def test_an_upload_whose_reply_was_lost_is_used(openai, provider):
    provider.batches.on_upload.inject(Fault.dropped())
    with pytest.raises(Exception, match="disconnected"):
        await openai.submit()
    [file] = provider.batches.files.values()
    assert (file.name.partition(".")[0], file.expires_after) == (NAME, 14 * 86400)
    await openai.run()
    assert (openai.fates(), len(uploads(provider))) == (replies(4), 1)
    assert not provider.batches.files


async def test_an_upload_of_other_content_is_deleted_and_other_tasks_are_not(openai, provider):
    provider.batches.on_create.inject(Fault.throttled(), times=2)
    for name in (NAME, f"{NAME}0"):
        with pytest.raises(Throttled):
            await openai.submit(2, name)
    await openai.run(3)
    assert openai.fates() == replies(3)
    assert [file.name.partition(".")[0] for file in provider.batches.files.values()] == [f"{NAME}0"]


async def test_a_server_need_not_take_an_expiry_or_list_its_files(openai, provider):
    provider.batches.on_upload.inject(Fault.error(400))
    provider.batches.on_list.always(Fault.error(404))
    await openai.run(name="first")
    await openai.run()
    assert (openai.fates(), provider.batches.files) == (replies(4), {})
    assert [request.status for request in uploads(provider)] == [400, 200, 200]


def test_other_handlers_have_no_batch_api(tmp_path):
    with pytest.raises(InvalidTask, match="'x' has no batch API; only those with the preset"):
        batch_handler(load(acme()), tmp_path, None)


async def test_the_plan_of_a_batch(make_rig, preset):
    rig = make_rig(preset, output={"a": "str"}, on_unknown="resend", idempotent=True)
    plan = rig.catalog.plan(rig.write(), datetime.now(UTC))
    assert (plan.provider, plan.job_timeout) == ("acme", timedelta(hours=30).total_seconds())
    assert (plan.can_find, plan.reasks, plan.refunded) == (True, 0, ())
    assert "usd" not in plan.lacking
    assert not any([plan.idempotent, plan.pays_twice, rig.handler.states_limits])
    assert rig.handler.poll_interval is None


async def test_the_commands_discount_outweighs_the_workers(make_rig, provider):
    command, worker = make_rig(OPENAI, batch_discount=0.25), make_rig(OPENAI)
    assert command.direct.inner.shape() == worker.direct.inner.shape()
    usage = {"usd": Decimal(2), "tokens": Decimal(8)}
    assert discounted(command.direct, usage) == {"usd": Decimal("1.5"), "tokens": 8}
    command.catalog = worker.catalog
    assert (await command.run()).usage["usd"] == provider.log.used("usd") * Decimal("1.5")


@pytest.mark.parametrize("share", [50, -1, "half"])
def test_a_discount_is_a_share(share):
    with pytest.raises(ConfigError, match="batch_discount"):
        Catalog(Config(handlers={"x": {"preset": OPENAI, "batch_discount": share}}))
