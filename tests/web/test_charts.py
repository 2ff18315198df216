"""What the server remembers of the status, and how that is drawn."""

from sluicegate.admission.status import provider_status
from sluicegate.model.reports import DeploymentStatus
from sluicegate.web.dashboard import charts, gauges
from sluicegate.web.dashboard.monitor import KEPT, Monitor, Sample
from tests.admission.rig import Rig


def test_a_chart_keeps_a_short_peak_and_does_not_bridge_a_gap():
    samples = [Sample(at, 9 if at == 1002 else 1, 10) for at in range(0, 1800, 2)]
    samples += [Sample(at, 1, 20) for at in range(3000, 3600, 2)]

    plot = charts.plot(samples, now=3600, span=3600)

    assert plot.peak == 9
    assert plot.line.count("M") == plot.limit.count("M") == 2
    assert charts.plot(samples, now=3600, span=900).peak == 1


def test_samples_follow_a_limit_through_a_change_and_are_dropped_after_an_hour():
    monitor = Monitor(client=None)

    def note(at, **limits):
        provider = provider_status(Rig(**limits).core, at)
        monitor.note(DeploymentStatus(providers=[provider], tenants=[]), at)
        return gauges.of_provider(provider)[-1]

    note(10, rate="5/s")
    rate = note(20, rate="8/s")
    assert [sample.limit for sample in monitor.samples(rate)] == [5, 8]
    note(15 + KEPT)
    assert [sample.limit for sample in monitor.samples(rate)] == [8]
