"""What a seed decides: the tasks, and which fault strikes when."""

import random
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from itertools import cycle

from sluicegate import TaskSpec

PATIENCE = 150
"""Seconds without any progress after which we stop waiting. Every recovery is far shorter."""
LONGEST_JOB = 8
ACCOUNTS = [f"a{n}" for n in range(5)]
TENANTS = [f"t{n:02}" for n in range(20)]

POOL = ["k0", "k1"]
"""Beta's accounts for the tasks that name none."""

KINDS = "rate", "account", "concurrency", "tenant", "page-rate", "budget", "key", "count"
RATE, ACCOUNT, CONCURRENCY, TENANT, PAGE_RATE, BUDGET, KEY, COUNT = KINDS
TURNS = "turns"

# Each provider meets another limit first: alpha its rate, beta its accounts', the rest their caps.
RATES = {"alpha": 10, "beta": 8, "gamma": 4, "delta": 4}
PROVIDERS = list(RATES)
"""Those that the faults strike."""
DIRECT = "delta"
POLLED = [name for name in PROVIDERS if name != DIRECT]
CALLING_BACK = ["beta", "gamma"]
UNPOLLED = "unpolled"
"""A task, and its handler at gamma, which polls so seldom that only a callback can end it."""

CONTESTED = "epsilon"
"""The provider of the contest between these tenants."""
POLITE, FLOODING, SLOW, HASTY = "polite", "flooding", "slow", "hasty"
REFUSED = {"forbidden": 403, "throttled": 429}
CONTEST_QUOTAS = {SLOW: 2, HASTY: 1}
"""They leave two of the provider's slots to the others."""
_CONTESTED_RATE = "2/200ms"
"""The slow tenant's quota is enough for both of its tokens."""

LIMITS = {
    **{(RATE, provider): rate for provider, rate in RATES.items()},
    **{(ACCOUNT, f"beta/{account}"): 3 for account in ACCOUNTS},
    **{(KEY, f"beta/{account}"): 2 for account in POOL},
    (CONCURRENCY, "gamma"): 8,
    (CONCURRENCY, DIRECT): 8,
    (RATE, CONTESTED): 10,
    (CONCURRENCY, CONTESTED): 5,
    (PAGE_RATE, "alpha"): 40,
    **{(TENANT, tenant): 3 for tenant in TENANTS},
}
TRAITS = {
    "alpha": {"cancellable": True},
    "beta": {"reply_seconds": 0.2},  # so that faults meet submits whose answer is on its way
    "gamma": {"idempotent": True, "separate_result": True},
    DIRECT: {"direct": True},
    CONTESTED: {},
}
RENEWING = "beta"
"""The provider whose keys expire."""
LATE = 3
"""For so many seconds a provider may lack a new job, or a job's result."""
CALL_TIMEOUT = 7
"""Less than the longest job, and far more than any other direct call takes on a busy machine."""
FIRST_RETENTION = 4
"""Seconds for which Temporal keeps the tasks that end before the faults begin."""
PRIVATE = "private-words"
"""A parameter that the database must not show if payloads are encrypted."""
SKEWS = (240, -180, -420, 600)
"""How many seconds the wall clock of each new worker is ahead."""

REBUILDS = ("admission reset", "admission deleted", "ledger reset", "ledger deleted")
"""The faults after which spending is made up from the tasks' records."""

KEY_VARIABLE = "CHAOS_KEY"
KEYS_URL_VARIABLE = "CHAOS_KEYS_URL"
DIRECTORY_VARIABLE = "CHAOS_DIRECTORY"
ENCRYPTION_VARIABLE = "CHAOS_ENCRYPTION_KEY"
SECRET_VARIABLE = "CHAOS_WEBHOOK_SECRET"
WEBHOOK = "backend"
STORAGE = "kept"
"""The folder for results' files, within the run's."""

_WITH_FILE = 4
"""One task in so many has a result that links to a file."""
_LARGE = 20
"""The pages of a large task."""
_SHARES = {"alpha": 47, "beta": 33, "gamma": 10, DIRECT: 10}
_JOB_SECONDS = {"alpha": (0, 0.5), "beta": (0.5, 2), "gamma": (2.5, 4), DIRECT: (2, 3)}
_INSTANT = {"beta": 0.15, DIRECT: 0.5}
"""The share of jobs that end at once. Beta's then call back before their submits are answered."""
_OPENING = [
    *[("alpha", TENANTS[-1], None)] * 5,
    *(("beta", tenant, ACCOUNTS[0]) for tenant in TENANTS[:5]),
    *(("beta", tenant, None) for tenant in TENANTS[14:19]),
    *(("gamma", tenant, None) for tenant in TENANTS[5:15]),
    *[(DIRECT, None, None)] * 10,
]
"""Long jobs that go first, and overfill each limit on slots even on a slow machine."""
_EARLY = {"page deleted": (0, 0.1)}
"""There are pages only while the backlog is long."""
_EARLY_IF_SHORT = {"worker killed": (0.1, 0.2)}
"""The direct call that it cuts off takes most of a minute to end and free its slot."""


@dataclass(frozen=True)
class Options:
    seed: int
    count: int
    short: bool
    find: bool
    rebuilds: bool
    broken: list[str]
    retention: float
    """Seconds for which Temporal keeps the tasks that meet the faults. 0 outlasts the run."""

    @property
    def encrypted(self):
        return self.short or self.seed % 2 == 1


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


def config(handlers, public_url, webhook_url, directory, options):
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
    providers[CONTESTED] = {"rate": _CONTESTED_RATE}
    for name in ("gamma", DIRECT, CONTESTED):
        providers[name]["concurrency"] = given[CONCURRENCY, name]
    # Equal turns would spread the work so thinly that no quota binds.
    tenants = {
        tenant: {"quota": given[TENANT, tenant], "weight": 8 if tenant in TENANTS[:3] else 1}
        for tenant in TENANTS
    }
    tenants |= {tenant: {"quota": quota} for tenant, quota in CONTEST_QUOTAS.items()}
    tenants[FLOODING] = {"weight": 20 if TURNS in broken else 1}
    for name, table in (providers | tenants).items():
        if (BUDGET, name) in given:
            table["budget"] = f"{given[BUDGET, name]} pages/month"
    encryption = {"encryption_keys_env": ENCRYPTION_VARIABLE} if options.encrypted else {}
    return encryption | {
        "timezone": _zone_in_mid_month(),
        "public_url": public_url,
        "on_final": "tests.chaos.hooks:on_final",
        "webhooks": {
            WEBHOOK: {"url": webhook_url, "secret_env": SECRET_VARIABLE, "events": ["task.ended"]}
        },
        "storage": str(directory / STORAGE),
        "allow_private_urls": True,
        "providers": providers,
        "tenants": tenants,
        "handlers": _handlers(handlers, reports=COUNT not in broken),
    }


def _handlers(tables, reports):
    for name, call in {"alpha": "poll", "beta": "poll", DIRECT: "call"}.items() if reports else ():
        tables[name][call]["usage"] = {"pages": "body.output.used"}
    common = {
        "usage": {"pages": "params.pages"},
        "submit_timeout": "5s",
        "prepare": "tests.chaos.hooks:prepare",
    }
    polled = {
        "poll_interval": "300ms",
        **dict.fromkeys(("lost_after", "result_wait", "find_wait"), 2 * LATE),
    }
    fixed, issued = {"api_key_env": KEY_VARIABLE}, {"credential": "tests.chaos.hooks:credential"}
    for name, table in tables.items():
        table |= common | ({"submit_timeout": CALL_TIMEOUT} if name == DIRECT else polled)
        table |= issued if name == RENEWING else fixed
    # No timeout may cut a slow `prepare` short, or it would stop being in the others' way.
    tables[CONTESTED] |= {"prepare": "tests.chaos.hooks:slow_prepare", "submit_timeout": "10m"}
    return tables | {UNPOLLED: tables["gamma"] | {"poll_interval": "1h"}}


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


def forgotten():
    """Tasks that spend of every provider's budget and of three tenants', and then vanish."""
    for provider, tenant in zip(PROVIDERS, cycle(TENANTS[1:4])):
        name = f"forgotten-{provider}"
        usage = {"pages": 3} | ({} if provider == "gamma" else {"used": 2})
        params = {"name": name, "tenant": tenant, **usage}
        yield TaskSpec(handler=provider, id=name, tenant=tenant, params=params)
    params = {"name": UNPOLLED, "seconds": 3, "pages": 1}
    yield TaskSpec(handler=UNPOLLED, id=UNPOLLED, params=params)


def doomed_call(number):
    """A slow direct call that goes first, and whose worker is to be killed."""
    return _long_task(f"task-doomed-{number}", DIRECT, None, None)


def in_storm(id):
    """Whether this is one of the tasks that meet the faults, and whose records are judged."""
    return id.startswith("task-")


def tasks(seed, count):
    rng = random.Random(f"tasks {seed}")
    opening = [_long_task(f"task-{n}", *labels) for n, labels in enumerate(_OPENING[:count])]
    specs = opening + [_task(rng, f"task-{n}") for n in range(len(opening), count)]
    for spec in specs[::_WITH_FILE]:
        spec.params["file"] = True
    return specs


def _long_task(name, provider, tenant, account):
    labels = {"tenant": tenant, "account": account}
    seconds = max(_JOB_SECONDS[DIRECT]) if provider == DIRECT else LONGEST_JOB
    usage = {"pages": 2, "used": 1} if provider == DIRECT else {"pages": 1}
    params = {"name": name, "seconds": seconds, "note": PRIVATE, **usage, **labels}
    return TaskSpec(handler=provider, id=name, params=params, priority=2, **labels)


def _task(rng, name):
    [provider] = rng.choices(list(_SHARES), list(_SHARES.values()))
    labels = {
        "tenant": rng.choice(TENANTS),
        "account": rng.choice([*ACCOUNTS, None]) if provider == "beta" else None,
    }
    seconds = LONGEST_JOB if rng.random() < 0.03 else rng.uniform(*_JOB_SECONDS[provider])
    if rng.random() < _INSTANT.get(provider, 0):
        seconds = 0
    pages = _LARGE if rng.random() < 0.08 else rng.randint(1, 6)
    usage = {"pages": pages} | ({} if provider == "gamma" else {"used": rng.randint(1, pages)})
    fate = {"fail": rng.random() < 0.02, "expires": rng.random() < 0.01}
    return TaskSpec(
        handler=provider,
        id=name,
        params={"name": name, "seconds": seconds, "note": PRIVATE, **usage, **fate, **labels},
        priority=int(rng.random() < 0.1),
        delay=rng.uniform(1, 5) if rng.random() < 0.03 else None,
        timeout=rng.uniform(6, 30) if rng.random() < 0.02 else None,
        **labels,
    )


def schedule(seed, count, faults, short):
    """Each fault strikes as often as `faults` says for 2,000 tasks, and at least once."""
    rng = random.Random(f"faults {seed}")
    last, early = (0.7, _EARLY | _EARLY_IF_SHORT) if short else (0.85, _EARLY)
    strikes = [
        Strike(fault, int(count * rng.uniform(*early.get(fault, (0.2, last)))), rng.random())
        for fault, times in faults.items()
        for _ in range(1 if short else max(1, round(times * count / 2000)))
    ]
    return sorted(strikes, key=lambda strike: strike.after)
