"""The list of scenarios, and what several of them use."""

from functools import partial

from sluicegate import Succeeded

SCENARIOS = {}
WITH_SINGLETONS = set()
"""The scenarios whose never-ending workflows are kept too. The others would add only bulk."""

ONE_EACH = {"*": {"quota": 1}}


def scenario(*variants, singletons=False):
    def register(play):
        name = play.__name__.replace("_", "-")
        plays = {f"{name}-{each}": partial(play, how=each) for each in variants} or {name: play}
        SCENARIOS.update(plays)
        WITH_SINGLETONS.update(plays if singletons else ())
        return play

    return register


def no_reply():
    return ConnectionError("no reply")


async def start_metered(stage, *handlers, **settings):
    """Unless the settings say otherwise, the provider and the tenant `t` have ample budgets."""
    stage.work.units = stage.other.units = ["pages"]
    ample = {"budget": "100 pages/month"}
    await stage.start(*handlers, **ample | {"tenants": {"t": ample}} | settings)


def pages(estimate, *, used=None, tenant="t"):
    """The options of a task with this estimate, whose job reports what it has `used`."""
    report = {"poll": [Succeeded("read", usage={"pages": used})]} if used else {}
    return {"usage": {"pages": estimate}, "tenant": tenant, **report}
