"""The simulated providers, in a process that does nothing else.

They enforce no limit, so that their logs show all that was sent.
"""

import multiprocessing
from contextlib import contextmanager
from multiprocessing.managers import BaseManager

from sluicegate.testing import Fault, SimulatedProvider
from tests.chaos.plan import RENEWING, TRAITS

REQUESTS = ("submit", "poll", "result", "find", "cancel")


class Providers:
    def __init__(self, find):
        # They serve until their process ends.
        self._all = {
            name: SimulatedProvider(**its, findable=find).__enter__()
            for name, its in TRAITS.items()
        }
        self.calm()

    def handlers(self):
        return {name: provider.handler(name) for name, provider in self._all.items()}

    def logs(self):
        return {name: provider.log for name, provider in self._all.items()}

    def submits(self):
        return sum(len(provider.log.submits) for provider in self._all.values())

    def running(self, name):
        """The names of the running jobs, the last to end first."""
        jobs = [job for job in self._all[name].log.jobs if job.running]
        return [job.name for job in sorted(jobs, key=lambda job: -job.end)]

    def inject(self, name, fault, times):
        for request in REQUESTS:
            getattr(self._all[name], f"on_{request}").inject(fault, times)

    def always(self, name, requests, fault, share, seconds):
        for request in requests:
            getattr(self._all[name], f"on_{request}").always(fault, share=share, seconds=seconds)

    def keys_url(self):
        return f"{self._all[RENEWING].url}/keys"

    def expire_keys(self):
        self._all[RENEWING].expire_keys()

    def down(self, name):
        self._all[name].down()

    def up(self, name):
        self._all[name].up()

    def calm(self):
        """Forget the faults that no request has met, and keep the one that tasks ask for."""
        for provider in self._all.values():
            provider.calm()
            provider.on_poll.rule = lambda poll: (
                Fault.ended() if poll.params.get("expires") else None
            )


class _Manager(BaseManager):
    pass


_Manager.register("Providers", Providers)


@contextmanager
def providers_apart(find):
    with _Manager(ctx=multiprocessing.get_context("spawn")) as manager:
        yield manager.Providers(find)
