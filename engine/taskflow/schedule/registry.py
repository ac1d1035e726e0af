"""`schedule`: where code defines its entries."""

import re
import shlex
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, Self

from taskflow import clock
from taskflow.base.errors import BadInput
from taskflow.base.redaction import MASK, passwords_in, redact
from taskflow.hosting import current_host, settings
from taskflow.hosting.current import per_host
from taskflow.jobs.definition import Job, known_jobs
from taskflow.jobs.flags import parse_command
from taskflow.schedule.builder import Builder, checked_function, job_target, name_of
from taskflow.schedule.entry import Entry, Target
from taskflow.schedule.times import step, timing_of

MAX_NAME = 500
_WORKS = "To work off the queue from a crontab line, use `taskflow schedule:run --work`. Otherwise keep a worker up."
_PLANS = "It is what runs the schedule, so start it from a crontab line or a process manager."
_ENGINE_COMMANDS = re.compile(
    r"dashboard|doctor|down|enqueue|health|jobs:list|key:generate|migrate|up"
    r"|runs:(list|show|signal|forget-step|rename-step)"
    r"|queue:(cancel|failed|forget|pause|resume|retry|start|status)"
    r"|limits:(list|pause|resume|set)"
    r"|schedule:(add|backfill|cancel-backfill|clear-cache|continue|history|interrupt|list|next"
    r"|pause|remove|trigger|why)"
)


class Group(Builder):
    """Shares its settings with the entries defined inside its `with` block."""

    def __init__(self, open_groups: list["Group"]) -> None:
        super().__init__()
        self._open_groups = open_groups

    def __enter__(self) -> Self:
        self._open_groups.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        self._open_groups.pop()


class Definition(Builder):
    """An entry being defined. Its target is looked up at load, when every job has been imported."""

    def __init__(self, default_name: str, target: Callable[[], Target], groups: list[Group], of: "Schedule") -> None:
        super().__init__()
        self._schedule = of
        self.entry_name = self.default_name = " ".join(default_name.split())
        #: Those in its command line, even if it has another name.
        self._passwords = frozenset(passwords_in(default_name))
        self._target = target
        self._layers: list[Builder] = [self, *reversed(groups)]

    @step
    def name(self, name: str) -> None:
        self.entry_name = str(name).strip()

    def before_change(self) -> None:
        self._schedule.refuse_if_closed(self.entry_name, "changed")

    def build(self) -> Entry:
        try:
            return self._build()
        except BadInput as error:
            cause = redact(str(error), passwords=self._passwords)
            raise BadInput(f"Entry {redact(self.entry_name)[:MAX_NAME]!r}: {cause}") from None

    def _build(self) -> Entry:
        if problems := [problem for layer in self._layers for problem in layer.problems]:
            raise BadInput(problems[0])
        if not 1 <= len(self.entry_name) <= MAX_NAME or not self.entry_name.isprintable():
            raise BadInput(f"Its name must be 1 to {MAX_NAME} printable characters. Set one with name().")
        fields: dict[str, Any] = {}
        for layer in reversed(self._layers):
            for field, value in layer.fields.items():
                fields[field] = (*fields.get(field, ()), *value) if isinstance(value, list) else value
        fields["then"] = tuple(look_up() for look_up in fields.get("then", ()))
        if fields.get("output_emails") and current_host().send_mail is None:
            raise BadInput("Mailing its output needs a `send_mail`, which the app has not given to TaskFlow.")
        target = self._target()
        timing = timing_of(self._layers, settings().schedule_timezone)
        if timing.next_slot(clock.now()) is None:
            raise BadInput("It has no possible slot: its days and hours exclude every time of its frequency.")
        return Entry(redact(self.entry_name), target, timing, passwords=self._passwords, **fields)


class Schedule:
    def __init__(self) -> None:
        self._definitions: list[Definition] = []
        self._open_groups: list[Group] = []
        self._entries: dict[str, Entry] | None = None

    def job(self, job: Job[...] | str, /, **arguments: Any) -> Definition:
        name = job if isinstance(job, str) else getattr(job, "name", name_of(job))
        return self._define(name, lambda: job_target(job, arguments))

    def command(self, line: Job[...] | str, words: Iterable[object] | str = ()) -> Definition:
        """A job and its flags as typed after `taskflow`: in one line, or as a job or a name with a list of words."""
        whole = _command_line(line, words)
        return self._define(whole, lambda: job_target(*_read_command(whole, line if isinstance(line, Job) else None)))

    def call(self, function: Callable[..., object], /, **arguments: Any) -> Definition:
        def target() -> Target:
            checked_function(function, "What is called", may_take="the arguments given", **arguments)
            return Target(function=partial(function, **arguments))

        return self._define(name_of(function), target)

    def exec(self, command: str) -> Definition:
        """A line for /bin/sh."""

        def target() -> Target:
            if not isinstance(command, str) or not command.strip():
                raise BadInput("exec() takes a shell command, as one string.")
            return Target(shell=command)

        return self._define(str(command), target)

    def group(self) -> Group:
        return Group(self._open_groups)

    def remove(self, name: str) -> None:
        """Drop an entry that was defined earlier, such as a built-in one."""
        self.refuse_if_closed(name, "removed")
        kept = [each for each in self._definitions if name.strip() not in (each.entry_name, redact(each.entry_name))]
        if len(kept) == len(self._definitions):
            raise BadInput(f"Entry {redact(name)!r} cannot be removed: none of that name is defined so far.")
        self._definitions, self._entries = kept, None

    def entries(self) -> dict[str, Entry]:
        """Every entry that code defines, checked, by name."""
        if self._entries is None:
            built: dict[str, Entry] = {}
            for definition in self._definitions:
                entry = definition.build()
                if built.setdefault(entry.name, entry) is not entry:
                    note = ", passwords aside" if MASK in entry.name else ""
                    raise BadInput(
                        f"Entry {entry.name!r} is defined twice{note}. Give one of them a name() of its own."
                    )
            self._entries = built
        return self._entries

    def definitions(self) -> list[Definition]:
        """As the code wrote them. Unlike those of `entries`, their names have their passwords."""
        return list(self._definitions)

    def close(self) -> None:
        """Loading is over. No beat or worker would learn of what this process defined from here on."""
        _closed().add(self)

    def open(self) -> None:
        _closed().discard(self)

    def refuse_if_closed(self, name: str, done: str) -> None:
        if self in _closed():
            raise BadInput(
                f"Entry {redact(name)[:MAX_NAME]!r} cannot be {done} after loading, since no beat would see that. "
                f"Do it at the top level of a module that {settings().variable('modules')} names, or of a job's file. "
                "While the app runs, use add(), pause() and remove() from taskflow.schedule.operations."
            )

    def _define(self, name: str, target: Callable[[], Target]) -> Definition:
        self.refuse_if_closed(name, "defined")
        self._definitions.append(Definition(name, target, self._open_groups, self))
        self._entries = None
        return self._definitions[-1]


@per_host
def _closed() -> set[Schedule]:
    """Another host has modules of its own to load."""
    return set()


def _command_line(job: Job[...] | str, words: Iterable[object] | str) -> str:
    """The same for a list of words as for the line that spells them, and so is the entry's name."""
    if not isinstance(job, Job | str):
        raise BadInput("command() takes a job or its name. Give a function @job, or use schedule.call().")
    if isinstance(words, Mapping | bytes) or not isinstance(words, Iterable):
        raise BadInput('command() takes a list of words, as in ["Taylor", "--force"]. For values, use schedule.job().')
    rest = words if isinstance(words, str) else shlex.join(map(str, words))
    start = job.name if isinstance(job, Job) else job
    return f"{start} {rest}" if rest else start


def _read_command(line: str, job: Job[...] | None = None) -> tuple[Job[...], dict[str, Any]]:
    """Given the job that the line starts with, it may be an internal one."""
    name = next(iter(line.lower().split()), "")
    if name not in map(str.lower, known_jobs()) and (advice := _advice_for_built_in(name)):
        raise BadInput(f"No job is named {name!r}, and an entry cannot run one of taskflow's own commands. {advice}")
    return parse_command(line, job)


def _advice_for_built_in(name: str) -> str | None:
    if name in ("queue:work", "queue:listen"):
        return _WORKS
    if name in ("schedule:run", "schedule:work"):
        return _PLANS
    if _ENGINE_COMMANDS.fullmatch(name) or any(each.name == name for each in current_host().commands()):
        return f'Run it in a shell, with schedule.exec("taskflow {name}").'
    return None


schedule = Schedule()
