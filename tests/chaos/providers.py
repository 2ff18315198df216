"""The simulated providers and the backend, in a process that does nothing else.

They enforce no limit, so that their logs show all that was sent.
"""

import multiprocessing
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from multiprocessing.managers import BaseManager

import httpx

from sluicegate.testing import Fault, SimulatedProvider
from sluicegate.testing.log import RequestEntry
from tests.chaos.backend import Backend, result_of
from tests.chaos.plan import CALLING_BACK, CONTESTED, DIRECT, REFUSED, RENEWING, TRAITS, in_storm

REQUESTS = ("submit", "poll", "result", "find", "cancel")


class Providers:
    def __init__(self, find, secret):
        # They serve until their process ends.
        self._all = {
            name: SimulatedProvider(
                **its, findable=find and name != DIRECT, callbacks=name in CALLING_BACK
            ).__enter__()
            for name, its in TRAITS.items()
        }
        self._backend = Backend(secret)
        for provider in self._all.values():
            provider.result_of = partial(result_of, files_url=self._backend.files_url)
        self._holds = ExitStack()
        self._http = httpx.Client(trust_env=False)
        self._called_early = set()
        self.calm()

    def handlers(self):
        return {name: provider.handler(name) for name, provider in self._all.items()}

    def logs(self):
        return {name: provider.log for name, provider in self._all.items()}

    def submits(self):
        """How many there have been of the tasks that meet the faults."""
        return sum(in_storm(s.name) for each in self._all.values() for s in each.log.submits)

    def running(self, name):
        """The names of the running jobs, the last to end first."""
        jobs = [job for job in self._all[name].log.jobs if job.running]
        return [job.name for job in sorted(jobs, key=lambda job: -job.end)]

    def caller(self, name):
        """The API key of the direct call with this name, if it is open."""
        jobs = self._all[DIRECT].log.jobs
        return next((job.api_key for job in jobs if job.name == name and job.running), None)

    def finish(self, name):
        self._all[name].finish()

    def call_back_early(self, name):
        """Announce the end of each job that is still running, once."""
        log = self._all[name].log
        for job in log.jobs:
            if job.running and job.callback_url and (name, job.id) not in self._called_early:
                self._called_early.add((name, job.id))
                threading.Thread(target=self._call_back, args=(log, job), daemon=True).start()

    def _call_back(self, log, job):
        entry = RequestEntry(time.monotonic(), job_id=job.id, params=job.params)
        with suppress(httpx.HTTPError):
            entry.status = self._http.post(job.callback_url, json={"id": job.id}).status_code
        log.callbacks.append(entry)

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

    def hold_submits(self, name):
        self._holds.enter_context(self._all[name].on_submit.hold())

    def release_submits(self):
        self._holds.close()

    def files_url(self):
        return self._backend.files_url

    def webhook_url(self):
        return self._backend.webhook_url

    def refuse_webhooks(self, refuses):
        self._backend.refuses_webhooks = refuses

    def deliveries(self):
        return self._backend.deliveries.copy()

    def mend(self):
        """Behave well towards every task and tenant."""
        for provider in self._all.values():
            provider.calm()

    def calm(self):
        """Forget the faults that no request has met, and keep those that tasks ask for."""
        for provider in self._all.values():
            provider.calm()
            provider.on_poll.rule = lambda poll: (
                Fault.ended() if poll.params.get("expires") else None
            )
        self._all[CONTESTED].on_submit.rule = lambda submit: (
            Fault.error(REFUSED[submit.tenant]) if submit.tenant in REFUSED else None
        )


class _Manager(BaseManager):
    pass


_Manager.register("Providers", Providers)


@contextmanager
def providers_apart(find, secret):
    with _Manager(ctx=multiprocessing.get_context("spawn")) as manager:
        yield manager.Providers(find, secret)
