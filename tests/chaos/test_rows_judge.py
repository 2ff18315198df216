"""The judge of a run of many rows passes a good run, and names each fault that is planted in it."""

from decimal import Decimal

import pytest

from benchmarks import reviews
from benchmarks.fast_model import Call
from benchmarks.reviews import Labelled
from tests.chaos.rows_judge import Bill, Evidence, Outage, Stop, judge

A, B, C = map(reviews.marker, range(3))
USD = Decimal("0.0001")


@pytest.fixture
def evidence():
    """A kill at 10 s cuts off the last row's call, which is sent again with consent."""
    done = [Labelled(row, "SUCCEEDED", [row]) for row in (A, B, C)]
    sent = [(A, 1), (B, 2), (C, 9.5), (C, 21)]
    return Evidence(
        rows=3,
        limit=1,
        calls=[Call(at, row, 200, 0, 0, at + 1) for row, at in sent],
        bills=[Bill(row, at, USD, at + 1) for row, at in sent],
        outages=[Outage(10, 10)],
        stops=[
            Stop(20, [*done[:2], Labelled(C, "SUBMIT_UNKNOWN", [])], 4 * USD, maximum=4 * USD),
            Stop(30, done, 5 * USD, consented=True),
        ],
    )


def checks(evidence):
    return {check for check, _ in judge(evidence)}


def test_a_good_run_passes(evidence):
    assert judge(evidence) == []


@pytest.mark.parametrize(
    ("row", "at"),
    [(A, 15), (A, 25), (A, 35), (C, 15), (C, 25)],
    ids=["before consent", "after it", "after the end", "unknown, too early", "unknown, thrice"],
)
def test_a_second_bill_is_caught(evidence, row, at):
    evidence.bills.append(Bill(row, at, USD, None))
    assert checks(evidence) == {"billed twice"}


def test_a_resend_without_consent_is_caught(evidence):
    evidence.stops[1] = evidence.stops[1]._replace(consented=False, reported=4 * USD)
    assert judge(evidence) == [("billed twice", f"at stop 2, {C} has 2 bills and 0 consents")]


def test_swapped_answers_in_the_output_are_caught(evidence, tmp_path):
    lines = [
        f"Order {row}.,SUCCEEDED,['{answer}']"
        for row, answer in zip((A, B, C), (B, A, C), strict=True)
    ]
    (tmp_path / reviews.OUT).write_text("\n".join(["review,status,topics", *lines]))
    evidence.stops[1] = evidence.stops[1]._replace(labels=list(reviews.read_labels(tmp_path)))
    assert judge(evidence) == [
        ("wrong answer", f"at stop 2, {A} has the answer to ['{B}']"),
        ("wrong answer", f"at stop 2, {B} has the answer to ['{A}']"),
        ("ends", "2 rows lack their answers"),
    ]


@pytest.mark.parametrize(
    "change",
    [{"at": 5, "answered_at": 6}, {"at": 15, "answered_at": 16}, {"is_stored": True}],
    ids=["long before the kill", "after it", "still at the vendor"],
)
def test_an_answer_that_should_have_been_kept_is_caught(evidence, change):
    evidence.bills[2] = evidence.bills[2]._replace(**change)
    assert checks(evidence) == {"answer lost"}


@pytest.mark.parametrize(
    ("change", "check"),
    [
        ({"maximum": 2 * USD}, "maximum"),
        ({"reported": 2 * USD}, "usage"),
        ({"reported": 6 * USD}, "usage"),
    ],
)
def test_wrong_amounts_are_caught(evidence, change, check):
    evidence.stops[0] = evidence.stops[0]._replace(**change)
    assert checks(evidence) == {check}


def test_passed_limits_are_caught(evidence):
    evidence.calls.append(Call(1.5, B, 429, 0, 0, 1.6))
    assert checks(evidence) == {"rate", "at once"}


def test_a_file_that_is_left_at_the_vendor_is_caught(evidence):
    evidence.left_at_vendor = ["file-1"]
    assert judge(evidence) == [("left at the vendor", "file-1")]
