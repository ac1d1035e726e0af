"""`@job`: a function that is a Dramatiq actor, with its tries, limits and hooks."""

import difflib
import inspect
import re
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, Protocol, TypeVar, Unpack, overload

import dramatiq

from taskflow.base import options
from taskflow.base.annotations import signature_of
from taskflow.base.calling import call, delegating, innermost, is_generator
from taskflow.base.errors import BadInput
from taskflow.base.options import Duration
from taskflow.base.tasks import Task
from taskflow.database.async_drivers import must_be_awaited
from taskflow.database.belonging import chosen_session
from taskflow.database.joining import AnyAsyncSession, AnySession, session_of
from taskflow.history import failure_of
from taskflow.hosting.keys import seal
from taskflow.jobs.arguments import Signature
from taskflow.jobs.attempt import Attempt, current_attempt
from taskflow.jobs.batching import ItemSignature
from taskflow.jobs.broker import LedgerMessage, broker
from taskflow.jobs.dispatch import Dispatcher, Labels, Using, read_options
from taskflow.jobs.executor import execute
from taskflow.jobs.policies import Key, Policies, PolicyOptions, refuse_other_terms
from taskflow.jobs.workflow.parts import Part, R_co
from taskflow.ledger.requests import Request, hook
from taskflow.ledger.tables import FAILED

P = ParamSpec("P")
R = TypeVar("R")
Item = TypeVar("Item")
Callback = TypeVar("Callback", bound=Callable[..., Any])


class JobOptions(PolicyOptions, total=False):
    queue: str
    tries: int
    backoff: Duration | Sequence[Duration]
    timeout: Duration
    priority: int
    tags: Sequence[str]
    hook_queue: str | None
    #: An internal job is only dispatched by code: it is no command, and no listing shows it.
    internal: bool
    #: Whether a program may start it over HTTP, where the host has such a route.
    http: bool
    #: Whether each attempt has a child process to itself.
    isolated: bool
    max_memory: int | str | None


class Job(dramatiq.Actor[P, Any], Generic[P, R_co]):
    def __init__(self, function: Callable[P, Any], name: str, **given: Unpack[JobOptions]) -> None:
        if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z_][\w:.-]{0,119}", name, re.ASCII):
            raise BadInput(f'A job needs a name of letters, digits and :._-, as in @job("reports:build"): {name!r}')
        if name in broker.actors:
            raise BadInput(f"Job {name} is defined twice; the first is in {broker.actors[name].fn.__module__}.")
        if is_generator(function):
            raise BadInput(f"Job {name} is a generator, so calling it would not run its body.")
        self.name = name
        self.signature = (Signature if given.get("batch") is None else ItemSignature)(name, function)
        self.summary = (inspect.getdoc(function) or "").partition("\n")[0]
        try:
            queue = options.queue_name(given.get("queue", "default"))
            self._take(given)
        except BadInput as error:
            raise BadInput(f"Job {name}: {error}") from None
        self.failure_hook: Job[...] | None = None
        self.retry_callback: Callable[..., Any] | None = None
        self.cancel_callback: Callable[..., Any] | None = None
        super().__init__(function, broker=broker, actor_name=name, queue_name=queue, priority=0, options={})
        self.fn = function  # Dramatiq wraps an `async def` for a loop of its own

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Any:
        """Dramatiq's would log the arguments."""
        return self.fn(*args, **kwargs)

    def execute(self, attempt: Attempt) -> Iterator[Task]:
        return execute(attempt, self.signature, self.fn)

    @property
    def is_async(self) -> bool:
        """Whether its runs wait on a worker's event loop, and so need no thread."""
        return not self.isolated and inspect.iscoroutinefunction(innermost(self.fn))

    def dispatch(self, *args: P.args, **kwargs: P.kwargs) -> int:
        """Queue a run and return its id. Inside `transaction()`, the run commits with it."""
        return self.using().dispatch(*args, **kwargs)

    async def adispatch(self, *args: P.args, **kwargs: P.kwargs) -> int:
        """`dispatch` for async code. It also joins an `AsyncSession`, and never blocks the event loop."""
        return await self.using().adispatch(*args, **kwargs)

    def part(self, *args: P.args, **kwargs: P.kwargs) -> Part[R_co]:
        """A run for `gather` or `call` to queue, and wait for."""
        return self.using().part(*args, **kwargs)

    def using(
        self, *, db: "AnySession | AnyAsyncSession | None" = None, at_once: bool = False, **chosen: Unpack[Using]
    ) -> Dispatcher[P, R_co]:
        """Choose the transaction, or other options than the job's own, for one dispatch."""
        fields, labels = read_options(chosen) if chosen else ({}, None)
        if chosen:
            self.policies.refuse_what_contradicts(chosen)
        request = partial(self.request, labels=labels) if labels else self.request
        session = None if db is None else session_of(db)
        if session and (at_once or not must_be_awaited(session)):
            chosen_session(session, at_once=at_once)
            session.flush()  # so that new rows have their ids when the arguments are read
        return Dispatcher(self.signature, request, session, fields, at_once)

    def message_with_options(self, **given: Any) -> dramatiq.Message[Any]:
        return LedgerMessage.of(super().message_with_options(**given))

    def request(self, arguments: Mapping[str, Any], labels: Labels | None = None) -> Request:
        """Describe a run of this job, without recording it."""
        dumped = self.signature.dump(self.signature.bind((), arguments))
        fields = self.limit_keys(arguments)
        if labels or self._tagged:
            fields |= (labels or Labels()).fields(self._tagged, self.signature.with_defaults(arguments), dumped)
        return self._request(seal(dumped), **fields)

    def limit_keys(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        return self.policies.keys(partial(self._value_of, arguments=arguments)) if self.policies else {}

    def on_failure(self, function: Callback) -> Callback:
        """Call `function(error, **arguments)` in a run of its own, after the last attempt has failed."""
        callback = self._callback(function, "error")

        @delegating
        def tell(*_: Any, **arguments: Any) -> None:
            own = {name: items[0] for name, items in arguments.items()} if self.policies.batch else arguments
            callback(failure_of(current_attempt().claim.hook_of), own)

        name = f"{self.name}:on_failure"
        self.failure_hook = Job(self.fn, name, queue=self.queue_name, priority=self.run_priority, internal=True)
        self.failure_hook.signature = type(self.signature)(name, self.fn)
        self.failure_hook.fn = tell  # the hook has the job's signature, and so reads its stored arguments
        return function

    def on_retry(self, function: Callback) -> Callback:
        """Call `function(db, **arguments)` in the transaction in which an operator retries a run."""
        self.retry_callback = self._callback_on_stored(function)
        return function

    def on_cancel(self, function: Callback) -> Callback:
        """Call `function(db, **arguments)` in the transaction that cancels a run."""
        self.cancel_callback = self._callback_on_stored(function)
        return function

    def _take(self, given: JobOptions) -> None:
        options.refuse_unknown(given, JobOptions.__annotations__)
        self.internal = given.get("internal", False)
        self.http = options.flag("http", given.get("http", False))
        if self.http and self.internal:
            raise BadInput("an internal job is only dispatched by code, so it takes no http=True.")
        memory = given.get("max_memory")
        self.max_memory = None if memory is None else options.size("max_memory", memory)
        self.isolated = options.flag("isolated", given.get("isolated", memory is not None))
        if self.max_memory and not self.isolated:
            raise BadInput("max_memory limits a process of the job's own, so it takes no isolated=False.")
        self.hook_queue = (hook_queue := given.get("hook_queue")) and options.queue_name(hook_queue)
        self.tries = options.count("tries", given.get("tries", 3))
        self.backoff = options.backoff(given.get("backoff", (2, 8)))
        self.timeout = options.seconds("timeout", given.get("timeout", 3600), least=0.001)
        #: Dramatiq's own `priority` only orders the runs that a process has claimed already.
        self.run_priority = options.priority(given.get("priority", 0))
        self.policies = Policies(given, self.signature.parameters)
        if limits := self.policies.limits:
            refuse_other_terms([*(it for each in known_jobs().values() for it in each.policies.limits), *limits])
        self._tagged = options.tags(given.get("tags", ()))
        if unknown := [name for name in self._tagged if name not in self.signature.parameters]:
            raise BadInput(f"its tags name parameters, and it has no {unknown[0]!r}. Give other tags with using().")

    def _request(self, sealed: str | None, **fields: Any) -> Request:
        hooks = []
        if self.failure_hook:
            hooks.append(hook(self.failure_hook._request(None), on=[FAILED], queue=self.hook_queue))
        policy = (self.tries, self.backoff, self.timeout)
        return Request(self.name, self.queue_name, sealed, *policy, hooks=hooks, priority=self.run_priority, **fields)

    def _value_of(self, key: Key, arguments: Mapping[str, Any]) -> object:
        if isinstance(key, str):
            return self.signature.with_defaults(arguments)[key]
        return call(key, **self._wanted(key, arguments, after=0))

    def _wanted(self, function: Callable[..., Any], arguments: Mapping[str, Any], after: int = 1) -> dict[str, Any]:
        """A callback may leave out the arguments that it has no use for."""
        complete = self.signature.with_defaults(arguments)
        parameters = list(signature_of(function).parameters.values())[after:]
        if any(each.kind is each.VAR_KEYWORD for each in parameters):
            return complete
        return {each.name: complete[each.name] for each in parameters if each.name in complete}

    def _callback(self, function: Callable[..., Any], first: str) -> Callable[[Any, Mapping[str, Any]], Any]:
        if is_generator(function):
            raise BadInput(f"Job {self.name}: its hook is a generator, so calling it would not run its body.")
        try:
            signature_of(function).bind(None, **self._wanted(function, {}))
        except TypeError as error:
            raise BadInput(
                f"Job {self.name}: {function.__name__} must take `{first}`, then the job's arguments: {error}."
            ) from None
        return lambda given, arguments: call(function, given, **self._wanted(function, arguments))

    def _callback_on_stored(self, function: Callable[..., Any]) -> Callable[[Any, str], Any]:
        """It is called in an operator's process, whose code may fit only the arguments that it asks for."""
        callback = self._callback(function, "db")
        wants_all = any(each.kind is each.VAR_KEYWORD for each in signature_of(function).parameters.values())
        load = self.signature.load if wants_all else partial(self.signature.load_some, names=self._wanted(function, {}))
        return lambda db, stored: callback(db, load(stored))


class JobDecorator(Protocol):
    @overload
    def __call__(self, function: Callable[P, Awaitable[R]], /) -> Job[P, R]: ...
    @overload
    def __call__(self, function: Callable[P, R], /) -> Job[P, R]: ...


if TYPE_CHECKING:

    class BatchOptions(JobOptions):
        batch: int  # type: ignore[misc]  # required here, which chooses the overload

    class BatchJob(Job[..., R_co], Generic[Item, R_co]):
        """Its one parameter's name cannot be carried over from a list to an item, so any name passes."""

        def dispatch(self, item: Item = ..., /, **named: Item) -> int: ...
        async def adispatch(self, item: Item = ..., /, **named: Item) -> int: ...
        def part(self, item: Item = ..., /, **named: Item) -> Part[R_co]: ...

    _Results = Sequence[R | Exception]

    class BatchDecorator(Protocol):
        @overload
        def __call__(self, function: Callable[[list[Item]], Awaitable[None] | None], /) -> BatchJob[Item, None]: ...
        @overload
        def __call__(self, function: Callable[[list[Item]], Awaitable[_Results[R]]], /) -> BatchJob[Item, R]: ...
        @overload
        def __call__(self, function: Callable[[list[Item]], _Results[R]], /) -> BatchJob[Item, R]: ...
        @overload
        def __call__(
            self, function: Callable[[list[Item]], Awaitable[_Results[R] | None] | _Results[R] | None], /
        ) -> BatchJob[Item, R | None]: ...


@overload
def job(name: str, **given: "Unpack[BatchOptions]") -> "BatchDecorator": ...  # type: ignore[overload-overlap]
@overload
def job(name: str, **given: Unpack[JobOptions]) -> JobDecorator: ...
def job(name: str, **given: Any) -> Any:
    """Make a function a job. By default it has three tries of an hour each, 2 and 8 seconds apart."""
    if callable(name):
        raise BadInput('A job needs a name: write @job("area:verb").')
    return lambda function: Job(function, name, **given)


def known_jobs() -> dict[str, Job[...]]:
    """Every job that this process has loaded, by name, the internal ones included."""
    return {name: actor for name, actor in broker.actors.copy().items() if isinstance(actor, Job)}


def known_shapes() -> dict[str, str]:
    return {name: each.signature.shape for name, each in known_jobs().items()}


def public_jobs() -> dict[str, Job[...]]:
    return {name: each for name, each in sorted(known_jobs().items()) if not each.internal}


def find_job(name: str, *, besides: Iterable[str] = ()) -> Job[...]:
    """The job that a person means by this name. `besides` are other names that they may have meant."""
    jobs = public_jobs()
    typed = name.strip()
    if found := jobs.get(typed) or {key.lower(): each for key, each in jobs.items()}.get(typed.lower()):
        return found
    close = difflib.get_close_matches(typed.lower(), [*jobs, *besides], n=1)
    hint = f"Did you mean {close[0]}?" if close else "`taskflow jobs:list` shows them all."
    raise BadInput(f"No job is named {typed!r}. {hint}")
