"""For migration 0010: the first release's runs name their entry in their arguments too, with its password."""

import json
from contextlib import suppress
from typing import Any

from sqlalchemy import JSON, Connection, column, func, select, table, update

from shared.migrations.entry_names import present_name
from taskflow.hosting import redact
from taskflow.hosting.keys import Undecryptable, seal, unseal

BATCH = 1000
_JOBS_OF_ENTRIES = ("schedule:call", "schedule:exec", "schedule:after", "schedule:email-output")
_runs = table(
    "taskflow_runs",
    *map(column, ("id", "job", "arguments", "state", "schedule", "hook_of")),
    column("hooks", JSON(none_as_null=True)),
)
_followed = _runs.alias("followed")
#: As migration 0002 has renamed it. A hook belongs to the entry of the run that it follows.
_ENTRY = func.coalesce(_runs.c.schedule, select(_followed.c.schedule).filter_by(id=_runs.c.hook_of).scalar_subquery())
#: A run that has failed or was cancelled can be retried.
_MAY_YET_ASK_FOR_ITS_ENTRY = select(_runs, _ENTRY.label("entry")).where(
    _runs.c.state.not_in(("done", "skipped")),
    _runs.c.job.in_(_JOBS_OF_ENTRIES) | (_runs.c.schedule.is_not(None) & _runs.c.hooks.is_not(None)),
)


def rename_in_arguments(connection: Connection) -> None:
    batch, after = _MAY_YET_ASK_FOR_ITS_ENTRY.order_by(_runs.c.id).limit(BATCH), 0
    while rows := connection.execute(batch.where(_runs.c.id > after)).all():
        for run in rows:
            arguments = _renamed(run.job, run.arguments, run.entry)
            hooks = run.hooks and [_renamed_hook(hook, run.entry) for hook in run.hooks]
            if (arguments, hooks) != (run.arguments, run.hooks):
                connection.execute(update(_runs).where(_runs.c.id == run.id).values(arguments=arguments, hooks=hooks))
        after = rows[-1].id


def _renamed_hook(hook: dict[str, Any], stored_name: str | None) -> dict[str, Any]:
    if hook["job"] not in _JOBS_OF_ENTRIES:
        return hook
    return hook | {"arguments": _renamed(hook["job"], hook["arguments"], stored_name)}


def _renamed(job: str, sealed: str | None, stored_name: str | None) -> str | None:
    if sealed and job in _JOBS_OF_ENTRIES:
        with suppress(Undecryptable):  # no worker can read it either
            arguments = json.loads(unseal(sealed))
            # The masked name alone would not do: what differs only in a password may be another entry.
            if redact(old := arguments["entry"]) != old and (new := present_name(old) or stored_name):
                return seal(json.dumps(arguments | {"entry": new}))
    return sealed
