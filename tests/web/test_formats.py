"""The dashboard's rules that need no server."""

import json
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest

from sluicegate.client.actions.preview import FORGOTTEN, Seen
from sluicegate.model.records import Status, TaskError
from sluicegate.model.reports import Change, Source
from sluicegate.web.dashboard import formats
from sluicegate.web.dashboard.batches import Tally
from sluicegate.web.dashboard.overview import expiries


@pytest.mark.parametrize(
    ("message", "shown"),
    [
        ("give its id (--job-id), or `change` it", "give its id, or change it"),
        ("2 PENDING_SUBMIT, not 'FAILED'", "2 “Waiting”, not 'FAILED'"),
        ("1 pages, 21 pages, 0.1 pages", "1 page, 21 pages, 0.1 pages"),
        ("begins again at 2030-01-02T03:00:00Z", "resets at 2030-01-02 03:00:00 UTC"),
        ("the file is no PDF", "the file is no PDF"),
        ("3, as in the file", "3, as in the configuration"),
        ("no page from the file a.pdf", "no page from the file a.pdf"),
    ],
)
def test_a_message_is_put_in_the_readers_words(message, shown):
    assert formats.plain(message) == shown


def test_amounts_line_up_and_a_limit_names_its_source():
    assert formats.places([Decimal("1.5"), Decimal("0.0015")], "usd") == 4
    assert formats.quantity(Decimal("1819.265"), "usd") == "1,819.27 USD"
    assert formats.quantities({"tasks": 1, "usd": Decimal("1204.5")}) == "1,204.50 USD, 1 job"
    assert formats.quantity(Decimal("0.0004"), "usd") == "0.0004 USD"
    assert formats.origin(Source(origin="plan")) == "From its plan"
    over = Source(origin="operator", by="ann", beneath="3")
    assert formats.origin(over) == "Set by ann, in place of 3"


def test_only_a_pause_that_ran_to_its_end_has_expired():
    now = datetime.now(UTC)

    def order(action, at, until=None):
        at, until = (n and now + timedelta(minutes=n) for n in (at, until))
        return Change(at=at, by="ann", action=action, provider="a", after="", until=until)

    resumed = [order("pause", -50, -40), order("resume", -45)]
    repeated = [order("pause", -30, -20), order("pause", -29, -20)]
    log = [*resumed, *repeated, order("pause", -10, 10)][::-1]
    assert [each.at for each in expiries(log)] == [repeated[0].until]


def test_only_the_start_of_a_long_value_is_formatted():
    text = formats.as_json([*range(1000), object()], 50)  # Its end cannot be formatted at all.
    assert text[:50] == json.dumps([*range(1000)], indent=2)[:50]
    assert len(text) > 50


def test_a_providers_words_stay_as_they_are():
    said = "`scan.pdf` has 1 pages and is FAILED"
    assert {formats.error_text(said, code) for code in ("job_failed", "E42")} == {said}
    assert formats.error_text("it needs 1 pages", "over_budget") == "it needs 1 page"


def test_no_currency_is_left_out_of_what_was_spent():
    usage = {"eur": Decimal("0.1"), "usd": Decimal(900), "pages": Decimal(5000)}
    assert formats.main_unit(usage) == "usd"
    assert formats.spent(usage, "usd") == "0.10 EUR, 900.00 USD"
    assert [formats.main_unit(each) for each in ({"tasks": 9, "pages": 1}, {})] == [
        "pages",
        "tasks",
    ]
    assert formats.spent({}, "usd") == "0.00 USD"


@pytest.mark.parametrize(
    ("rows", "succeeded", "failed"), [(100, 90, 10), (100, 100, 0), (None, 100, 10)]
)
def test_rows_of_a_vendors_batch_that_succeed_later_are_no_failures(rows, succeeded, failed):
    tally = Tally(rows=rows, unnamed_passed=succeeded)
    tally.unnamed["truncated"] = 10
    assert tally.still_unnamed.total() == failed


def test_a_corrected_row_is_no_failure_and_one_whose_id_looks_alike_still_is():
    error, tally = TaskError(code="job_failed", message=""), Tally(rows=2)
    tally.note("a_pdf-1111", "task", error)
    tally.note("a_pdf-2222", "task", None)
    assert [failure.key for failure in tally.still_failed] == ["a_pdf-1111"]
    tally.note("a_pdf-3333", "task", None)
    assert (tally.succeeded, tally.still_failed) == (2, [])

    sampled = Tally(rows=100)
    sampled.note(f"r1-{'a' * 16}", "task", error)
    sampled.note(f"r1-{'b' * 16}", "task", None, ended=False)
    assert sampled.still_failed == []


def test_confirming_one_task_past_retention_confirms_no_other():
    assert len({Seen(id, FORGOTTEN, Status.SUCCEEDED).digest for id in "ab"}) == 2
