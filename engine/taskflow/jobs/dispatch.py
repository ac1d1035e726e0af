"""Dispatching: from a call's arguments to a run in the caller's transaction."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, ParamSpec

from sqlalchemy.orm import Session

from taskflow.base.errors import BadInput
from taskflow.database.belonging import callers_transaction
from taskflow.hosting.logs import current_request_id
from taskflow.jobs.arguments import Signature
from taskflow.jobs.attempt import running_attempt
from taskflow.jobs.tracing import trace_dispatch
from taskflow.jobs.workflow.parts import Part
from taskflow.ledger.requests import Request, record, record_alone

P = ParamSpec("P")


@dataclass(frozen=True)
class Dispatcher(Generic[P]):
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
        requests = self.requests(arguments)
        if len(requests) > 1 and (requests[0].unique_key or requests[0].debounce_key):
            raise ValueError("A `unique` or `debounce` key stands for one run, so several cannot share it.")
        return trace_dispatch(requests, self._record)

    def _record(self, requests: Sequence[Request]) -> list[int]:
        if not requests:
            return []
        with callers_transaction(f"A dispatch of {requests[0].job}", self.db, at_once=self.at_once) as db:
            return record(db, requests) if db else record_alone(requests)

    def part(self, *args: P.args, **kwargs: P.kwargs) -> Part:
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
