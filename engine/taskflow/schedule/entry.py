"""An entry of the schedule, complete and checked, and the run that it asks for."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from typing import Any, Literal

from taskflow.hosting import settings
from taskflow.jobs.definition import Job, known_jobs
from taskflow.ledger.requests import Hook, Request, hook
from taskflow.ledger.tables import CANCELLED, DONE, FAILED
from taskflow.schedule.timing import Timing

#: The jobs that carry an entry's code to the workers. Their argument is the entry's name, so nothing
#: executable is ever read from the database.
CALL_JOB, EXEC_JOB = "schedule:call", "schedule:exec"
AFTER_JOB, EMAIL_JOB = "schedule:after", "schedule:email-output"

Function = Callable[..., object]


@dataclass(frozen=True)
class Target:
    """What an entry runs: a job with its arguments, a function, or a shell command."""

    job: Job[...] | None = None
    arguments: Mapping[str, Any] = field(default_factory=dict)
    function: Callable[[], object] | None = None
    shell: str | None = field(default=None, repr=False)


@dataclass(frozen=True)
class Entry:
    name: str
    target: Target
    timing: Timing
    description: str | None = None
    queue: str | None = None
    tries: int | None = None
    timeout: float | None = None
    overlap: Literal["skip", "allow", "wait"] = "skip"
    #: How long a live run blocks the slots after it. None is for as long as it lives.
    block_seconds: float | None = None
    catch_up: Literal["latest", "all", "none"] = "latest"
    catch_up_seconds: int | None = None
    #: How long after its slot a run may still start.
    expires_seconds: float | None = None
    environments: tuple[str, ...] = ()
    in_maintenance: bool = False
    when_paused: bool = False
    #: Each is a function and the truth value that lets the run go ahead.
    conditions: tuple[tuple[Function, bool], ...] = ()
    before: tuple[Function, ...] = ()
    #: Each is a function, the states after which it is called, and whether it is given the output.
    after: tuple[tuple[Function, tuple[str, ...], bool], ...] = ()
    #: Each is a path and whether to append to it.
    output_files: tuple[tuple[str, bool], ...] = ()
    #: Each is an address and the states after which it gets the output.
    output_emails: tuple[tuple[str, tuple[str, ...]], ...] = ()
    then: tuple[Target, ...] = ()
    #: Those in its command line, which the command may print.
    passwords: frozenset[str] = field(default=frozenset(), repr=False)
    #: Whether `schedule:add` made it, rather than code.
    added: bool = False
    #: Why an added entry cannot run any more.
    broken: str | None = None

    @property
    def job(self) -> Job[...]:
        return self.target.job or known_jobs()[EXEC_JOB if self.target.shell else CALL_JOB]

    @property
    def runs_here(self) -> bool:
        return not self.environments or settings().app_env in self.environments

    def expiry(self, slot: datetime | None) -> datetime | None:
        return slot + timedelta(seconds=self.expires_seconds) if slot and self.expires_seconds else None

    def request(self, slot: datetime | None, *, in_turn: bool, caught_up: bool = False) -> Request:
        request = self.job.request(self.target.arguments if self.target.job else {"entry": self.name})
        queue = self.queue or request.queue
        return replace(
            request,
            queue=queue,
            tries=self.tries or request.tries,
            timeout=self.timeout or request.timeout,
            hooks=[*request.hooks, *self._hooks()],
            in_turn=in_turn and self.overlap != "allow",
            caught_up=caught_up,
            needs_entry=bool(
                self.conditions or self.before or self.output_files or (caught_up and self.timing.is_narrowed)
            ),
            in_maintenance=self.in_maintenance,
            schedule=self.name,
            slot=slot,
            expires_at=self.expiry(slot),
        )

    def _hooks(self) -> list[Hook]:
        hooks = []
        if self.after or self.output_files:
            states = {state for _, on, _ in self.after for state in on} | (
                {DONE, FAILED} if self.output_files else set()
            )
            request = known_jobs()[AFTER_JOB].request({"entry": self.name})
            hooks.append(hook(request, on=[each for each in (DONE, FAILED, CANCELLED) if each in states], queue=None))
        for address, on in self.output_emails:
            request = known_jobs()[EMAIL_JOB].request({"entry": self.name, "address": address})
            hooks.append(hook(request, on=on, queue=request.queue))
        for target in self.then:
            assert target.job is not None
            request = target.job.request(target.arguments)
            hooks.append(hook(request, on=[DONE], queue=request.queue))
        return hooks
