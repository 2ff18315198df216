"""What has been set for tenants at run time, small enough for 100,000 to fit the ledger's state.

Tenants with equal terms are stored together. When even their names are too much, those that have
only a plan are known by a digest, and `status` lists them only while they have tasks.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

from sluicegate.admission.limits import DEFAULTS
from sluicegate.admission.spending import key_of
from sluicegate.admission.terms import NO_LAYERS, UNSET, Layers

MOST_BYTES = 1_050_000
_DIGEST_BYTES = 10
_DIGEST_LENGTH = len(key_of("", ""))
_DIGEST = "\t"
"""Begins a key that is a digest. Names are printable, so none has a tab."""

Groups = list[tuple[Layers, list[str], str]]
"""Terms, with the names of those who have them, and the digests of the others run together."""


def grouped(layers: Mapping[str, Layers]) -> Groups:
    groups: defaultdict[Layers, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
    for key, each in layers.items():
        groups[each][key[0] == _DIGEST].append(key.removeprefix(_DIGEST))
    return [(each, names, "".join(digests)) for each, (names, digests) in groups.items()]


class Plans:
    def __init__(self, carried: Groups) -> None:
        self._layers: dict[str, Layers] = {}
        self._uses: Counter[Layers] = Counter()
        for layers, names, digests in carried:
            starts = range(0, len(digests), _DIGEST_LENGTH)
            keys = [*names, *(_DIGEST + digests[n : n + _DIGEST_LENGTH] for n in starts)]
            self._layers |= dict.fromkeys(keys, layers)
            self._uses[layers] = len(keys)
        self.names = {key: None for key in self._layers if key[0] != _DIGEST}
        """Of the tenants that are known by name."""
        self._size = self._least_size = sum(map(_size_of_terms, self._uses))
        unnamed = _DIGEST_BYTES * (len(self._layers) - len(self.names))
        self._size += unnamed + sum(map(_size_of_name, self.names))
        self._least_size += unnamed + sum(_least_size(n, self._layers[n]) for n in self.names)

    def dump(self) -> Groups:
        return grouped(self._layers)

    def get(self, tenant: str) -> Layers:
        found = self._layers.get(tenant)
        if found is None and len(self._layers) > len(self.names):
            found = self._layers.get(_digest(tenant))
        return found or NO_LAYERS

    def unnamed(self) -> dict[str, Layers]:
        """By `key_of` each tenant that is known only by that."""
        return {key[1:]: each for key, each in self._layers.items() if key[0] == _DIGEST}

    def has_room(self, changes: Mapping[str, Layers], *, only: bool) -> bool:
        """Whether these would fit. `only` says that all other plans go."""
        new = {layers for layers in changes.values() if only or not self._uses[layers]}
        size = sum(map(_size_of_terms, new)) + sum(_least_size(*each) for each in changes.items())
        if only:
            kept = ((name, self._layers[name]._replace(plan=UNSET)) for name in self.names)
            return (
                size + sum(_least_size(*each) for each in kept if each[0] not in changes)
                <= MOST_BYTES
            )
        size -= sum(_least_size(tenant, self.get(tenant)) for tenant in changes)
        return size <= 0 or self._least_size + size <= MOST_BYTES

    def set(self, tenant: str, layers: Layers) -> None:
        self._remove(tenant if tenant in self._layers else _digest(tenant))
        if layers != NO_LAYERS:
            self._add(tenant, layers)
        if self._size > MOST_BYTES:
            for name in [name for name in self.names if not _needs_name(name, self._layers[name])]:
                layers = self._layers[name]
                self._remove(name)
                self._add(_digest(name), layers)

    def drop_unnamed(self, keep: Iterable[str]) -> int:
        """Return how many plans that has removed."""
        kept = set(map(_digest, keep))
        keys = [key for key in self._layers if key[0] == _DIGEST and key not in kept]
        for key in keys:
            self._remove(key)
        return len(keys)

    def _add(self, key: str, layers: Layers) -> None:
        self._layers[key] = layers
        if key[0] != _DIGEST:
            self.names[key] = None
        self._count(key, layers, 1)

    def _remove(self, key: str) -> None:
        if layers := self._layers.pop(key, None):
            self.names.pop(key, None)
            self._count(key, layers, -1)

    def _count(self, key: str, layers: Layers, sign: int) -> None:
        self._uses[layers] += sign
        terms = _size_of_terms(layers) if self._uses[layers] == (sign > 0) else 0
        self._size += sign * (terms + _size_of_name(key))
        self._least_size += sign * (terms + _least_size(key, layers))


def _digest(tenant: str) -> str:
    return _DIGEST + key_of(tenant, "")


def _needs_name(tenant: str, layers: Layers) -> bool:
    """Operators must see what operators have set, and a short name is smaller than its digest."""
    return tenant == DEFAULTS or layers.operator != UNSET or _size_of_name(tenant) <= _DIGEST_BYTES


def _size_of_name(key: str) -> int:
    return _DIGEST_BYTES if key[0] == _DIGEST else len(key.encode()) + 2


def _least_size(key: str, layers: Layers) -> int:
    if layers == NO_LAYERS:
        return 0
    return _size_of_name(key) if _needs_name(key, layers) else _DIGEST_BYTES


def _size_of_terms(layers: Layers) -> int:
    budgets = len(layers.plan.budget or ()) + len(layers.operator.budget or ())
    earlier = sum(10 + len(by.encode()) for _, by in layers.earlier)
    return 14 + 10 * budgets + len(layers.by.encode()) + earlier
