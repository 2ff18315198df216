"""The list of scenarios, and what several of them use."""

from functools import partial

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
