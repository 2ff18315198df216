"""What a seed decides: the tasks, and which fault strikes when."""

import random
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from itertools import cycle

from sluicegate import TaskSpec

LONGEST_JOB = 8
ACCOUNTS = [f"a{n}" for n in range(5)]
TENANTS = [f"t{n:02}" for n in range(20)]

POOL = ["k0", "k1"]
"""Beta's accounts for the tasks that name none."""

KINDS = "rate", "account", "concurrency", "tenant", "page-rate", "budget", "key", "count"
RATE, ACCOUNT, CONCURRENCY, TENANT, PAGE_RATE, BUDGET, KEY, COUNT = KINDS

# Each provider meets another limit first: alpha its rate, beta its accounts', gamma its own cap.
RATES = {"alpha": 10, "beta": 8, "gamma": 4}
PROVIDERS = list(RATES)
LIMITS = {
    **{(RATE, provider): rate for provider, rate in RATES.items()},
    **{(ACCOUNT, f"beta/{account}"): 3 for account in ACCOUNTS},
    **{(KEY, f"beta/{account}"): 2 for account in POOL},
    (CONCURRENCY, "gamma"): 8,
    (PAGE_RATE, "alpha"): 40,
    **{(TENANT, tenant): 3 for tenant in TENANTS},
}
TRAITS = {
    "alpha": {"cancellable": True},
    "beta": {"reply_seconds": 0.2},  # so that faults meet submits whose answer is on its way
    "gamma": {"idempotent": True, "separate_result": True},
}
RENEWING = "beta"
"""The provider whose keys expire."""
LATE = 3
"""For so many seconds a provider may lack a new job, or a job's result."""
SKEWS = (240, -180, -420, 600)
"""How many seconds the wall clock of each new worker is ahead."""

REBUILDS = ("admission reset", "admission deleted", "ledger reset", "ledger deleted")
"""The faults after which spending is made up from the tasks' records."""

KEY_VARIABLE = "CHAOS_KEY"
KEYS_URL_VARIABLE = "CHAOS_KEYS_URL"
DIRECTORY_VARIABLE = "CHAOS_DIRECTORY"

_LARGE = 20
"""The pages of a large task."""
_SHARES = {"alpha": 52, "beta": 37, "gamma": 11}
_JOB_SECONDS = {"alpha": (0, 0.5), "beta": (0.5, 2), "gamma": (2.5, 4)}
_OPENING = [
    *[("alpha", TENANTS[-1], None)] * 5,
    *(("beta", tenant, ACCOUNTS[0]) for tenant in TENANTS[:5]),
    *(("beta", tenant, None) for tenant in TENANTS[14:19]),
    *(("gamma", tenant, None) for tenant in TENANTS[5:15]),
]
"""Long jobs that go first, and overfill each limit on slots even on a slow machine."""
_EARLY = {"page deleted": (0, 0.1)}
"""There are pages only while the backlog is long."""


@dataclass(frozen=True)
class Options:
    seed: int
    count: int
    short: bool
    find: bool
    rebuilds: bool
    broken: list[str]


@dataclass(frozen=True)
class Strike:
    fault: str
    after: int
    """Submits that the providers have seen. Unlike a time, this suits a machine of any speed."""
    seed: float


def limits(count):
    """Three tenants spend their budgets. The other budgets are ample, and only count."""
    ample = {(BUDGET, name): count * _LARGE for name in (*PROVIDERS, *TENANTS[3:6])}
    return LIMITS | ample | {(BUDGET, tenant): max(_LARGE, count // 10) for tenant in TENANTS[:3]}


def rates(limits, provider, tasks):
    pages = limits.get((PAGE_RATE, provider))
    return [f"{tasks}/s", *([f"{pages} pages/s"] if pages else [])]


def config(handlers, options):
    """The workers' file. A `broken` kind of limit is three times what the judge allows."""
    broken = options.broken
    given = {key: n * (3 if key[0] in broken else 1) for key, n in limits(options.count).items()}
    providers = {
        name: {"rate": rates(given, name, given[RATE, name]), "unknown_hold": LONGEST_JOB + 2}
        for name in RATES
    }
    providers["beta"]["pool"] = POOL
    providers["beta"]["accounts"] = {
        account: {"concurrency": given[KEY if account in POOL else ACCOUNT, f"beta/{account}"]}
        for account in (*ACCOUNTS, *POOL)
    }
    providers["gamma"]["concurrency"] = given[CONCURRENCY, "gamma"]
    # Equal turns would spread the work so thinly that no quota binds.
    tenants = {
        tenant: {"quota": given[TENANT, tenant], "weight": 8 if tenant in TENANTS[:3] else 1}
        for tenant in TENANTS
    }
    for name, table in (providers | tenants).items():
        if (BUDGET, name) in given:
            table["budget"] = f"{given[BUDGET, name]} pages/month"
    for name in ("alpha", "beta") if COUNT not in broken else ():
        handlers[name]["poll"]["usage"] = {"pages": "body.output.used"}
    common = {
        "usage": {"pages": "params.pages"},
        "poll_interval": "300ms",
        "submit_timeout": "5s",
        "prepare": "tests.chaos.hooks:prepare",
        **dict.fromkeys(("lost_after", "result_wait", "find_wait"), 2 * LATE),
    }
    fixed, issued = {"api_key_env": KEY_VARIABLE}, {"credential": "tests.chaos.hooks:credential"}
    return {
        "timezone": _zone_in_mid_month(),
        "on_final": "tests.chaos.hooks:on_final",
        "providers": providers,
        "tenants": tenants,
        "handlers": {
            name: table | common | (issued if name == RENEWING else fixed)
            for name, table in handlers.items()
        },
    }


def _zone_in_mid_month():
    """A time zone where no budget begins again during the run."""
    now = datetime.now(UTC)
    return "UTC" if (now + timedelta(hours=6)).month == now.month else "Etc/GMT+12"


def burst(provider, names):
    """Tasks that only the provider's rate holds back."""
    for name, account in zip(names, cycle(ACCOUNTS if provider == "beta" else [None])):
        yield TaskSpec(
            handler=provider, id=name, account=account, params={"name": name, "pages": 1}
        )


def tasks(seed, count):
    rng = random.Random(f"tasks {seed}")
    opening = [_long_task(f"task-{n}", *labels) for n, labels in enumerate(_OPENING[:count])]
    return opening + [_task(rng, f"task-{n}") for n in range(len(opening), count)]


def _long_task(name, provider, tenant, account):
    labels = {"tenant": tenant, "account": account}
    params = {"name": name, "seconds": LONGEST_JOB, "pages": 1, **labels}
    return TaskSpec(handler=provider, id=name, params=params, priority=2, **labels)


def _task(rng, name):
    [provider] = rng.choices(list(_SHARES), list(_SHARES.values()))
    labels = {
        "tenant": rng.choice(TENANTS),
        "account": rng.choice([*ACCOUNTS, None]) if provider == "beta" else None,
    }
    seconds = LONGEST_JOB if rng.random() < 0.03 else rng.uniform(*_JOB_SECONDS[provider])
    pages = _LARGE if rng.random() < 0.08 else rng.randint(1, 6)
    usage = {"pages": pages} | ({} if provider == "gamma" else {"used": rng.randint(1, pages)})
    fate = {"fail": rng.random() < 0.02, "expires": rng.random() < 0.01}
    return TaskSpec(
        handler=provider,
        id=name,
        params={"name": name, "seconds": seconds, **usage, **fate, **labels},
        priority=int(rng.random() < 0.1),
        delay=rng.uniform(1, 5) if rng.random() < 0.03 else None,
        timeout=rng.uniform(6, 30) if rng.random() < 0.02 else None,
        **labels,
    )


def schedule(seed, count, faults, short):
    """Each fault strikes as often as `faults` says for 2,000 tasks, and at least once."""
    rng = random.Random(f"faults {seed}")
    last = 0.7 if short else 0.85
    strikes = [
        Strike(fault, int(count * rng.uniform(*_EARLY.get(fault, (0.2, last)))), rng.random())
        for fault, times in faults.items()
        for _ in range(1 if short else max(1, round(times * count / 2000)))
    ]
    return sorted(strikes, key=lambda strike: strike.after)
