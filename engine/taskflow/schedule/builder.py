"""The vocabulary of an entry's policies and hooks. With `Times`, it is what `schedule.job(...)` returns."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import timedelta
from pathlib import PurePosixPath
from typing import Any, Self

from taskflow.base import options
from taskflow.base.annotations import signature_of
from taskflow.base.calling import is_generator
from taskflow.base.errors import BadInput
from taskflow.jobs.definition import Job, find_job
from taskflow.ledger.tables import CANCELLED, DONE, FAILED
from taskflow.schedule.entry import Function, Target
from taskflow.schedule.spelling import parse_duration
from taskflow.schedule.times import Times, step

Addresses = str | Iterable[str]


class Builder(Times):
    """Collects the fields of an `Entry`. Lists add to those of the enclosing groups; the rest override."""

    def __init__(self) -> None:
        super().__init__()
        self.fields: dict[str, Any] = {}

    @step
    def description(self, text: str) -> None:
        self.fields["description"] = str(text)

    @step
    def on_queue(self, queue: str) -> None:
        self.fields["queue"] = options.queue_name(queue)

    @step
    def tries(self, tries: int) -> None:
        self.fields["tries"] = options.count("tries", tries)

    @step
    def timeout(self, seconds: float) -> None:
        self.fields["timeout"] = options.seconds("timeout", seconds, least=0.001)

    # Whether it runs.

    @step
    def when(self, condition: Callable[[], object] | bool) -> None:
        self._add("conditions", (_condition(condition), True))

    @step
    def skip(self, condition: Callable[[], object] | bool) -> None:
        self._add("conditions", (_condition(condition), False))

    @step
    def environments(self, *names: str | Iterable[str]) -> None:
        if not (listed := _flatten(names)):
            raise BadInput("environments() needs at least one name.")
        self.fields["environments"] = tuple(name.lower() for name in listed)

    @step
    def even_in_maintenance_mode(self) -> None:
        self.fields["in_maintenance"] = True

    @step
    def even_when_paused(self) -> None:
        self.fields["when_paused"] = True

    # Policies.

    @step
    def without_overlapping(self, minutes: float | None = None) -> None:
        if minutes is not None and not (isinstance(minutes, int | float) and 0 < minutes < 1e7):
            raise BadInput(f"without_overlapping takes a positive number of minutes, not {minutes!r}.")
        self.fields |= {"overlap": "skip", "block_seconds": minutes and minutes * 60}

    @step
    def allow_overlapping(self) -> None:
        self.fields["overlap"] = "allow"

    @step
    def wait_for_previous(self) -> None:
        self.fields["overlap"] = "wait"

    @step
    def catch_up(self, which: str = "latest", *, within: str | int | timedelta | None = None) -> None:
        if (chosen := str(which).strip().lower()) not in ("latest", "all", "none"):
            raise BadInput(f'catch_up takes "latest", "all" or "none", not {which!r}.')
        self.fields |= {"catch_up": chosen, "catch_up_seconds": None if within is None else parse_duration(within)}

    @step
    def expires(self, after: options.Duration | str) -> None:
        given = parse_duration(after) if isinstance(after, str) else after
        self.fields["expires_seconds"] = options.seconds("expires", given, least=0.001)

    def on_one_server(self) -> Self:
        """Always holds: a slot has one run, however many beats there are."""
        return self

    def run_in_background(self) -> Self:
        """Always holds: entries run on workers, in parallel."""
        return self

    # Around a run.

    @step
    def before(self, function: Callable[[], object]) -> None:
        self._add("before", checked_function(function, "A before hook"))

    @step
    def after(self, function: Function) -> None:
        self._call_after(function, DONE, FAILED, CANCELLED)

    @step
    def on_success(self, function: Function) -> None:
        self._call_after(function, DONE)

    @step
    def on_failure(self, function: Function) -> None:
        self._call_after(function, FAILED)

    @step
    def then(self, job: Job[...] | str, /, **arguments: Any) -> None:
        self._add("then", lambda: job_target(job, arguments))

    @step
    def send_output_to(self, path: object) -> None:
        self._add("output_files", (_output_path(path), False))

    @step
    def append_output_to(self, path: object) -> None:
        self._add("output_files", (_output_path(path), True))

    @step
    def email_output_to(self, *addresses: Addresses) -> None:
        self._email(addresses, DONE, FAILED)

    @step
    def email_output_on_failure(self, *addresses: Addresses) -> None:
        self._email(addresses, FAILED)

    def _add(self, field: str, item: object) -> None:
        self.fields.setdefault(field, []).append(item)

    def _call_after(self, function: Function, *states: str) -> None:
        wants_output = accepts(function, "output") and _asks_for_output(function, offered=len(states) == 1)
        if not wants_output:
            checked_function(function, "A hook", may_take="nothing, or the output")
        self._add("after", (function, states, wants_output))

    def _email(self, addresses: Sequence[Addresses], *states: str) -> None:
        for address in _flatten(addresses) or [""]:
            self._add("output_emails", (options.address(address), states))


def job_target(job: Job[...] | str, arguments: Mapping[str, Any]) -> Target:
    if not isinstance(job, Job | str):
        raise BadInput(f"{name_of(job)} is not a job. Give it @job, or use schedule.call() or after() for a function.")
    found = find_job(job) if isinstance(job, str) else job
    found.request(arguments)  # so that wrong arguments fail at load, not at the first slot
    return Target(job=found, arguments=arguments)


def checked_function(function: Any, what: str, *, may_take: str = "no arguments", **given: Any) -> Function:
    if is_generator(function):
        raise BadInput(f"{what} must not be a generator, as {name_of(function)} is.")
    if not accepts(function, **given):
        raise BadInput(f"{what} must be a function that takes {may_take}, which {name_of(function)} is not.")
    return function  # type: ignore[no-any-return]


def accepts(function: Any, /, *args: object, **kwargs: object) -> bool:
    try:
        signature_of(function).bind(*args, **kwargs)
    except TypeError:
        return False
    except ValueError:
        pass  # some built-in functions have no signature to check
    return not is_generator(function)


def _asks_for_output(function: Function, *, offered: bool) -> bool:
    """An optional parameter is there for something else, unless it is named `output`."""
    try:
        first = next(iter(signature_of(function).parameters.values()))
    except ValueError:
        return offered
    return offered if first.kind is first.VAR_POSITIONAL else first.default is first.empty or first.name == "output"


def name_of(function: object) -> str:
    named = getattr(function, "func", function)  # a functools.partial
    return str(getattr(named, "__name__", type(named).__name__))


def _condition(condition: Callable[[], object] | bool) -> Function:
    return (lambda: condition) if isinstance(condition, bool) else checked_function(condition, "A condition")


def _flatten(values: Iterable[str | Iterable[str]]) -> list[str]:
    listed = [item for each in values for item in (each.split(",") if isinstance(each, str) else each)]
    return [str(item).strip() for item in listed if str(item).strip()]


def _output_path(given: object) -> str:
    path = PurePosixPath(str(given))
    if not path.name or not str(path).isprintable() or (".." in path.parts and not path.is_absolute()):
        raise BadInput(f"{given!r} is not an output path: give a relative one without `..`, or an absolute one.")
    return str(path)
