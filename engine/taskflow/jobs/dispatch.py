"""Dispatching: from a call's options and arguments to a run in the caller's transaction."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from functools import partial
from typing import Any, Generic, ParamSpec, TypedDict

from sqlalchemy.orm import Session

from taskflow.base import options
from taskflow.base.errors import BadInput
from taskflow.base.masking import secrets_among
from taskflow.base.options import Duration
from taskflow.base.stored_values import secrets_in
from taskflow.base.tasks import UNQUEUED
from taskflow.database.async_drivers import in_greenlet, off_the_loop
from taskflow.database.awaiting import awaited
from taskflow.database.belonging import callers_transaction
from taskflow.hosting.concealing import concealed, digest_keys, holds_a_secret, stored_tag
from taskflow.hosting.logs import current_request_id, printable
from taskflow.jobs.arguments import Signature
from taskflow.jobs.attempt import running_attempt
from taskflow.jobs.tracing import trace_dispatch
from taskflow.jobs.values.key_text import key_text
from taskflow.jobs.workflow.parts import Part, R_co
from taskflow.ledger.requests import Request, record, record_alone

P = ParamSpec("P")
#: To check and encrypt the arguments of more runs than this would hold up an event loop.
_FEW = 20


class Using(TypedDict, total=False):
    """None stands for the job's own."""

    queue: str | None
    priority: int | None
    tries: int | None
    timeout: Duration | None
    tags: Sequence[str] | None
    delay: Duration | None
    at: datetime | None
    expires: Duration | datetime | None
    unique: object
    debounce: object
    max_wait: Duration | None


_CHECKS: dict[str, Callable[[Any], object]] = {
    "queue": options.queue_name,
    "priority": options.priority,
    "tries": partial(options.count, "tries"),
    "timeout": partial(options.seconds, "timeout", least=0.001),
    "delay": partial(options.seconds, "delay"),
    "at": partial(options.instant, "at"),
    "max_wait": partial(options.seconds, "max_wait"),
}


class RunKey:
    """Spelled as it is given, since the caller may change the object before it dispatches."""

    def __init__(self, option: str, key: object) -> None:
        self._field = f"{option}_key"
        self._texts = [(each, options.key(option, key_text(key, digest_key=each))) for each in digest_keys()]
        self._secrets = secrets_among({"": key})

    def fields(self, secrets: Collection[str]) -> dict[str, Any]:
        """Whether it holds a secret may differ between two dispatches, so each form also names the other."""
        plain = [text for _, text in self._texts]
        digests = [concealed(text, key) for key, text in self._texts]
        stored = digests[0] if holds_a_secret(plain[0], [*self._secrets, *secrets]) else plain[0]
        rotating = len(self._texts) > 1 and (stored != plain[0] or plain[0] != plain[1])
        others = tuple(sorted({*plain, *digests} - {stored}))
        return {self._field: stored, "other_spellings": others, "key_lock": min(digests) if rotating else None}


@dataclass(frozen=True)
class Labels:
    """The tags and the `unique` or `debounce` key that `using` was given. Their stored form depends on the secrets."""

    tags: tuple[str, ...] = ()
    key: RunKey | None = None

    def fields(self, tagged: Collection[str], arguments: Mapping[str, Any], dumped: str) -> dict[str, Any]:
        """As fields of a `Request`. `tagged` are the parameters that the job's own tags name."""
        # The one has the defaults. The other knows a plain text that was given for a parameter of a secret type.
        secrets = secrets_among(arguments) + secrets_in(dumped)
        if dispatcher := running_attempt():
            secrets += dispatcher.secrets()
        tags = [*(printable(f"{name}:{key_text(arguments[name])}") for name in tagged), *self.tags]
        stored = tuple(stored_tag(tag, secrets)[: options.MAX_KEY] for tag in tags)
        return {"tags": stored, **(self.key.fields(secrets) if self.key else {})}


def read_options(chosen: Using) -> tuple[dict[str, Any], Labels | None]:
    """As fields of a `Request`, and the labels, whose stored form depends on the arguments."""
    options.refuse_unknown(chosen, Using.__annotations__)
    given: dict[str, Any] = {name: value for name, value in chosen.items() if value is not None}
    fields: dict[str, Any] = {name: check(given[name]) for name, check in _CHECKS.items() if name in given}
    if "at" in fields and fields.get("delay"):
        raise BadInput("Give `at` or `delay`, not both.")
    if "unique" in given and "debounce" in given:
        raise BadInput("Give `unique` or `debounce`, not both: one keeps the first arguments, the other the last.")
    if "max_wait" in given and "debounce" not in given:
        raise BadInput("`max_wait` needs `debounce`.")
    if isinstance(expires := chosen.get("expires"), datetime):
        fields["expires_at"] = options.instant("expires", expires)
    elif expires is not None:
        lasts = options.seconds("expires", expires, least=0.001)
        fields["expires_in"] = fields.get("delay", 0) + lasts
        fields["expires_at"] = fields["at"] + timedelta(seconds=lasts) if "at" in fields else None
    key = next((RunKey(option, given[option]) for option in ("unique", "debounce") if option in given), None)
    tags = options.tags(given.get("tags", ()))
    return fields, Labels(tags, key) if tags or key else None


@dataclass(frozen=True)
class Dispatcher(Generic[P, R_co]):
    """What `Job.using` returns."""

    signature: Signature
    request: Callable[[Mapping[str, Any]], Request]
    db: Session | None
    options: Mapping[str, Any]
    at_once: bool

    def dispatch(self, *args: P.args, **kwargs: P.kwargs) -> int:
        return self.dispatch_many([self.signature.bind(args, kwargs)])[0]

    def dispatch_many(self, arguments: Iterable[Mapping[str, Any]]) -> list[int]:
        """Queue a run for each mapping of arguments: all of them, or none if one is wrong."""
        return self._queue(self.requests(arguments))

    async def adispatch(self, *args: P.args, **kwargs: P.kwargs) -> int:
        return (await self.adispatch_many([self.signature.bind(args, kwargs)]))[0]

    async def adispatch_many(self, arguments: Iterable[Mapping[str, Any]]) -> list[int]:
        """`dispatch_many` for async code. It also joins an `AsyncSession`."""

        def dispatch() -> list[int]:
            if self.db and in_greenlet():  # which `using` could not await
                self.db.flush()
            listed = list(arguments)
            requests = partial(self.requests, listed)
            return self._queue(off_the_loop(requests, of=UNQUEUED) if len(listed) > _FEW else requests())

        return await awaited(dispatch, self.db, at_once=self.at_once)

    def _queue(self, requests: Sequence[Request]) -> list[int]:
        if len(requests) > 1 and (requests[0].unique_key or requests[0].debounce_key):
            raise ValueError("A `unique` or `debounce` key stands for one run, so several cannot share it.")
        return trace_dispatch(requests, self._record)

    def _record(self, requests: Sequence[Request]) -> list[int]:
        if not requests:
            return []
        with callers_transaction(f"A dispatch of {requests[0].job}", self.db, at_once=self.at_once) as db:
            return record(db, requests) if db else record_alone(requests)

    def part(self, *args: P.args, **kwargs: P.kwargs) -> Part[R_co]:
        """A run for `gather` or `call` to queue, and wait for."""
        [request] = self.requests([arguments := self.signature.bind(args, kwargs)])
        if request.unique_key or request.debounce_key:
            raise BadInput("A part belongs to one workflow, so it takes no `unique` or `debounce` key.")
        return Part(request, arguments)

    def requests(self, arguments: Iterable[Mapping[str, Any]]) -> list[Request]:
        fields = {**_origin(), **self.options}
        if all(each is None for each in fields.values()):
            return list(map(self.request, arguments))
        return [replace(each, **fields) for each in map(self.request, arguments)]


def _origin() -> dict[str, Any]:
    origin: dict[str, Any] = {"request_id": current_request_id()}
    if parent := running_attempt():
        # Work that goes on in maintenance mode would be no use if what it dispatches had to wait.
        origin |= {"parent_id": parent.id, "in_maintenance": parent.claim.in_maintenance}
    return origin
