"""A tenant's terms, and their layers: the file, its plan, and an operator's override."""

from collections.abc import Collection, Mapping
from decimal import Decimal
from typing import Any, Literal, NamedTuple

from sluicegate.admission.limits import DEFAULTS, Authors, Override, Rule, authors_of, by_name
from sluicegate.admission.spending import Calendar
from sluicegate.model.limits import Limit, Limits, OverBudget, lay_over, tightest
from sluicegate.model.reports import Origin

Layer = Literal["plan", "operator"]


class TenantTerms(NamedTuple):
    """None leaves the value to the layer below, and after the tenant's own, to those of "*"."""

    quota: int | None = None
    weight: float | None = None
    budget: Limits | None = None
    over_budget: OverBudget | None = None
    timezone: str | None = None

    @property
    def calendar(self) -> Calendar:
        return Calendar.of(self.budget, self.timezone)

    def limits(self, name: str) -> Limits | None:
        """The "quota" or the "budget"."""
        if name == "budget":
            return self.budget
        return None if self.quota is None else (Limit(Decimal(self.quota)),)

    def over(self, below: "TenantTerms") -> "TenantTerms":
        if below is UNSET:
            return self
        values = zip(self, below, strict=True)
        return TenantTerms._make(other if own is None else own for own, other in values)


UNSET = TenantTerms()


class Layers(NamedTuple):
    """What was set for one tenant at run time."""

    plan: TenantTerms = UNSET
    operator: TenantTerms = UNSET
    keeps_budgets: bool = False
    """The operator's budgets lie over those below, and do not replace them all."""
    by: str = ""
    """The operator who last set something."""
    earlier: Authors = ()

    def over(self, below: TenantTerms) -> TenantTerms:
        planned = self.plan.over(below)
        terms = self.operator.over(planned)
        if self.keeps_budgets and self.operator.budget:
            return terms._replace(budget=lay_over(self.operator.budget, planned.budget))
        return terms

    def changed(
        self, layer: Layer, values: Mapping[str, Any], *, keep_budgets: bool = False, by: str = ""
    ) -> "Layers":
        if layer == "plan":
            return self._replace(plan=self.plan._replace(**values))
        operator, old = self.operator._replace(**values), self.operator.budget
        keeps = self.keeps_budgets and "budget" not in values
        if "budget" in values and keep_budgets and operator.budget:
            operator = operator._replace(budget=lay_over(operator.budget, old))
            keeps = self.keeps_budgets or old is None
        new = TenantTerms(**values)
        kept = tuple(each for each in _all_limits(operator) if each not in _all_limits(new))
        earlier = authors_of(kept, self.by, self.earlier)
        return Layers(self.plan, operator, keeps, "" if operator == UNSET else by, earlier)


NO_LAYERS = Layers()


def _all_limits(terms: TenantTerms) -> Limits:
    return *(terms.limits("quota") or ()), *(terms.budget or ())


def rules_of(tenant: str, file: TenantTerms, layers: Layers, usual: TenantTerms) -> list[Rule]:
    """A tenant's quota and budgets, each with its source. `usual` has the terms of "*"."""
    origins: list[tuple[Origin, TenantTerms]] = [("file", file), ("plan", layers.plan)]
    rules = []
    for name in ("quota", "budget"):
        found: list[Rule] = []
        for origin, terms in origins if tenant == DEFAULTS else [("*", usual), *origins]:
            if (own := terms.limits(name)) is not None:
                found = [Rule(tenant, limit, origin) for limit in own]
        if (own := layers.operator.limits(name)) is not None:
            replaces = not (own and layers.keeps_budgets)
            found = Override(own, replaces, layers.by, layers.earlier).over(tenant, found)
        rules += found
    return rules


def strictest_terms(files: Collection[Mapping[str, TenantTerms]]) -> dict[str, TenantTerms]:
    def column(field: str, choose: Any) -> dict[str, Any]:
        values = [{name: getattr(terms, field) for name, terms in file.items()} for file in files]
        return by_name(
            [{n: v for n, v in each.items() if v is not None} for each in values], choose
        )

    # Of the two answers to a spent budget, "wait" is the one that loses no task.
    choices = min, min, tightest, max, min
    columns = [column(*pair) for pair in zip(TenantTerms._fields, choices, strict=True)]
    return {n: TenantTerms._make(c.get(n) for c in columns) for file in files for n in file}
