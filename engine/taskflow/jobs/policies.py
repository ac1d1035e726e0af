"""What a job asks of admission: limits of its own, shared ones, an order, fair turns, or batches."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from copy import copy
from typing import Any, Self, TypedDict

from taskflow.base import options
from taskflow.base.errors import BadInput
from taskflow.base.options import Duration, Rate
from taskflow.jobs.limit_keys import limit_key
from taskflow.ledger.run_keys import Keys, keys_in

#: A parameter's name, or a function of the arguments.
Key = str | Callable[..., object]
MAX_BATCH = 10_000
MAX_LIMITS = 10


class Limit:
    """One that several jobs count against, as against an outside API. An operator can pause or change it by name."""

    key: Key | None = None

    def __init__(self, name: str, *, rate: str | None = None, concurrency: int | None = None) -> None:
        if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z_][\w:.-]{0,119}", name, re.ASCII):
            raise BadInput(f'A limit needs a name of letters, digits and :._-, as in Limit("crm"): {name!r}')
        self.name = name.lower()
        try:
            self.rate = None if rate is None else Rate.parse(rate)
            self.concurrency = None if concurrency is None else options.count("concurrency", concurrency)
        except BadInput as error:
            raise BadInput(f"Limit {name}: {error}") from None

    def __repr__(self) -> str:
        return f"Limit({self.name!r})"

    def by(self, key: Key) -> Self:
        """The same limit, for each value of this parameter or function by itself."""
        keyed = copy(self)
        keyed.key = key
        return keyed


class PolicyOptions(TypedDict, total=False):
    concurrency: int | None
    concurrency_key: Key | None
    rate: str | None
    rate_key: Key | None
    limits: Sequence[Limit]
    order_key: Key | None
    fair_key: Key | None
    batch: int | None
    batch_wait: Duration | None


class Policies:
    def __init__(self, given: PolicyOptions, parameters: Collection[str]) -> None:
        concurrency, rate = given.get("concurrency"), given.get("rate")
        batch, wait = given.get("batch"), given.get("batch_wait")
        self.concurrency = None if concurrency is None else options.count("concurrency", concurrency)
        self.rate = None if rate is None else Rate.parse(rate)
        self.batch = None if batch is None else options.count("batch", batch)
        self.batch_wait = options.seconds("batch_wait", 0 if wait is None else wait)
        self.concurrency_key, self.rate_key = given.get("concurrency_key"), given.get("rate_key")
        self.order_key, self.fair_key = given.get("order_key"), given.get("fair_key")
        self.limits = _listed(given.get("limits", ()))
        keys = {name: given.get(name) for name in ("concurrency_key", "rate_key", "order_key", "fair_key")}
        for name, key in (keys | {f"the key of the limit {each.name}": each.key for each in self.limits}).items():
            if key is not None and not callable(key) and not (isinstance(key, str) and key in parameters):
                raise BadInput(f"{name} must be a function or a parameter's name, not {key!r}.")
        for option, needed in (("concurrency_key", "concurrency"), ("rate_key", "rate"), ("batch_wait", "batch")):
            if given.get(option) is not None and given.get(needed) is None:
                raise BadInput(f"{option} needs a {needed}.")
        if self.batch and self.batch > MAX_BATCH:
            raise BadInput(f"a batch may have up to {MAX_BATCH:,} items.")
        if self.batch and self.order_key:
            raise BadInput("an order key's runs go one at a time, so they cannot be a batch.")
        #: Whether each start needs a statement of its own, in the transaction that claims it.
        self.counts_starts = bool(self.rate or self.limits or self.batch)
        #: Whether a claim of its runs makes room for more.
        self.has_a_window = bool(self.fair_key or self.limits or self.batch)
        is_limited = bool(self.counts_starts or self.concurrency)
        #: Whether that policy is its only one.
        self.is_only_fair = bool(self.fair_key) and not (is_limited or self.order_key)
        self.is_only_ordered = bool(self.order_key) and not (is_limited or self.fair_key)
        self.is_only_batched = bool(self.batch) and not (self.concurrency or self.rate or self.limits or self.fair_key)
        self._any = is_limited or bool(self.fair_key or self.order_key)

    def __bool__(self) -> bool:
        return self._any

    def keys(self, value_of: Callable[[Key], object]) -> dict[str, Any]:
        """As fields of a `Request`."""

        def stored(key: Key | None) -> str | None:
            return None if key is None else limit_key(value_of(key))

        limits = tuple((each.name, stored(each.key) or "") for each in self.limits)
        return {
            "gate": stored(self.concurrency_key) or ("all" if self else None),
            "rate_key": stored(self.rate_key),
            "order_key": stored(self.order_key),
            "keys": Keys(stored(self.fair_key), limits).text(),
        }

    def are_in(self, keys: str | None, order_key: str | None) -> bool:
        """Not for a run that was dispatched before its job had them all."""
        has = keys_in(keys)
        limits = {(name, bool(key)) for name, key in has.limits}
        lacks_a_limit = any((each.name, each.key is not None) not in limits for each in self.limits)
        return not (lacks_a_limit or (self.fair_key and not has.fair) or (self.order_key and not order_key))

    def refuse_what_contradicts(self, chosen: Mapping[str, Any]) -> None:
        """Among the options of one dispatch."""
        for option, what in (("priority", "it"), ("debounce", "its newer arguments")):
            if self.order_key and chosen.get(option) is not None:
                raise BadInput(f"A run with an order key takes no `{option}`, by which {what} would pass earlier runs.")


def _listed(limits: Sequence[Limit]) -> list[Limit]:
    if not isinstance(limits, list | tuple) or not all(isinstance(each, Limit) for each in limits):
        raise BadInput('limits is a list of Limit objects, as in limits=[Limit("crm", rate="10/s")].')
    if len({(each.name, each.key is None) for each in limits}) < len(limits) or len(limits) > MAX_LIMITS:
        raise BadInput(f"it may have {MAX_LIMITS} limits, each once for all and once by a key.")
    return sorted(limits, key=lambda each: (each.name, each.key is not None))


def refuse_other_terms(limits: Sequence[Limit]) -> None:
    """Or which of them holds would depend on the job that asks."""
    terms: dict[str, object] = {}
    for each in limits:
        if terms.setdefault(each.name, (each.rate, each.concurrency)) != (each.rate, each.concurrency):
            raise BadInput(f"the limit {each.name} is defined twice, with other terms. Define it once, and import it.")
