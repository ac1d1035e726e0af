"""An entry's command line: a job and its flags, as typed after `taskflow`."""

import re
import shlex
from collections.abc import Iterable, Mapping
from typing import Any

from taskflow.base.errors import BadInput
from taskflow.hosting import current_host
from taskflow.jobs.definition import Job, known_jobs
from taskflow.jobs.flags import parse_command

_WORKS = "To work off the queue from a crontab line, use `taskflow schedule:run --work`. Otherwise keep a worker up."
_PLANS = "It is what runs the schedule, so start it from a crontab line or a process manager."
_ENGINE_COMMANDS = re.compile(
    r"doctor|down|enqueue|health|jobs:list|key:generate|migrate|up|runs:(list|show|signal|forget-step|rename-step)"
    r"|queue:(cancel|failed|forget|pause|resume|retry|start|status)"
    r"|schedule:(add|backfill|cancel-backfill|clear-cache|continue|history|interrupt|list|next"
    r"|pause|remove|trigger|why)"
)


def command_line(job: Job[...] | str, words: Iterable[object] | str) -> str:
    """The same for a list of words as for the line that spells them, and so is the entry's name."""
    if not isinstance(job, Job | str):
        raise BadInput("command() takes a job or its name. Give a function @job, or use schedule.call().")
    if isinstance(words, Mapping | bytes) or not isinstance(words, Iterable):
        raise BadInput('command() takes a list of words, as in ["Taylor", "--force"]. For values, use schedule.job().')
    rest = words if isinstance(words, str) else shlex.join(map(str, words))
    start = job.name if isinstance(job, Job) else job
    return f"{start} {rest}" if rest else start


def read_command(line: str, job: Job[...] | None = None) -> tuple[Job[...], dict[str, Any]]:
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
