"""The list of what needs attention names each lasting fault in time, and is empty afterwards."""

from tests.chaos.evidence import Violation

NAMED_WITHIN = 60


def attention(evidence):
    for fault in evidence.lasting:
        yield from _naming(fault)
    for when, look in evidence.all_clears.items():
        for alert in look.alerts:
            yield Violation("all clear", f"{when}, the list still has {alert.key}: {alert}")
    if evidence.stalled:
        yield Violation("unfinished", "the run gave up waiting during or after the lasting faults")


def is_decided(fault):
    """Whether holding the fault for longer could not change its verdict for the better."""
    return any(_names(look, fault) or _is_late(look, fault) for look in _telling(fault))


def seconds_until_named(fault):
    """None if it never was."""
    times = (max(0, look.at - fault.since) for look in fault.looks if _names(look, fault))
    return next(times, None)


def _naming(fault):
    named = False
    for look in _telling(fault):
        if _names(look, fault):
            named = True
        elif named or _is_late(look, fault):
            keys = [alert.key for alert in look.alerts]
            problem = f"{'no longer' if named else 'not'} named after {look.at - fault.since:.0f} s"
            yield Violation("attention", f"'{fault.name}' was {problem}; the list had {keys}")
            return
    if not named:
        yield Violation("attention", f"'{fault.name}' was never named")


def _telling(fault):
    """On a starved machine `status` may give up. That is no all-clear, and hides the rest."""
    return (look for look in fault.looks if look.answered or _names(look, fault))


def _names(look, fault):
    return any(alert.kind == fault.kind and fault.subject in alert.text for alert in look.alerts)


def _is_late(look, fault):
    return look.at > fault.since + NAMED_WITHIN
