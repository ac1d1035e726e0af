"""For migration 0002: taking the passwords out of the entries' names that the first release stored."""

import secrets
from collections import Counter
from typing import Any

from sqlalchemy import JSON, Connection, column, select, table, update

from taskflow import load
from taskflow.hosting import redact
from taskflow.schedule import schedule

# Only the columns that hold a name.
_entries = table("entries", column("name"))
_runs = table("runs", column("schedule"), column("gate"))
_switches = table("switches", column("name"))
_horizons = table("horizons", column("schedule"))
_forgotten = table("forgotten", column("schedule"))
_incidents = table("incidents", column("id"), column("finding", JSON))
_PAUSE, _TURN = "entry:", "turn:"


def mask_stored_names(connection: Connection) -> dict[str, str]:
    """Move all that is stored under a name with a password to a name without it. Returns what was renamed."""
    pauses = connection.scalars(select(_switches.c.name).where(_switches.c.name.startswith(_PAUSE)))
    past = {name.removeprefix(_PAUSE) for name in pauses}
    for each in (_runs, _horizons, _forgotten):
        past.update(connection.scalars(select(each.c.schedule).where(each.c.schedule.is_not(None)).distinct()))
    names = _new_names(set(connection.scalars(select(_entries.c.name))), past)
    for old, new in names.items():
        _rename(connection, old, new)
    for incident_id, finding in connection.execute(select(_incidents)).all():
        if (masked := _masked(finding, names)) != finding:
            connection.execute(update(_incidents).where(_incidents.c.id == incident_id).values(finding=masked))
    return names


def present_name(old: str) -> str | None:
    """What the code now calls the entry that had this name or line, with its password in it."""
    load()  # `taskflow migrate` does not, so that it works while a job's file is broken
    same = [each for each in schedule.definitions() if each.entry_name == old]
    same = same or [each for each in schedule.definitions() if each.default_name == old]
    return redact(same[0].entry_name) if len(same) == 1 else None


def with_masked_names(text: str, names: dict[str, str]) -> str:
    for old in sorted(names, key=len, reverse=True):
        text = text.replace(repr(old), repr(names[old])).replace(old, names[old])
    return redact(text)


def _new_names(current: set[str], past: set[str]) -> dict[str, str]:
    """No two become one, or an entry would get another's pause and queued runs."""
    masked = {name: redact(name) for name in current | past}
    taken = {name for name, safe in masked.items() if name == safe}
    # The code may have given it a name() since, as it must if two differ only in a password.
    defined = {old: new for old in masked.keys() - taken if (new := present_name(old))}
    names: dict[str, str] = {}
    for claims in (defined, {name: masked[name] for name in current}, masked):
        open_claims = {old: new for old, new in claims.items() if old not in names and new not in taken}
        rivals = Counter(open_claims.values())
        names |= {old: new for old, new in open_claims.items() if rivals[new] == 1}
        taken.update(rivals)
    # Random, since anything made from the password would let a reader test guesses.
    return {old: names.get(old, f"{safe} ({secrets.token_hex(4)})") for old, safe in masked.items() if old != safe}


def _rename(connection: Connection, old: str, new: str) -> None:
    its_turn = (_runs.c.schedule == old) & (_runs.c.gate == _TURN + old)
    connection.execute(update(_runs).where(its_turn).values(gate=_TURN + new))
    connection.execute(update(_switches).where(_switches.c.name == _PAUSE + old).values(name=_PAUSE + new))
    connection.execute(update(_entries).where(_entries.c.name == old).values(name=new))
    for each in (_runs, _horizons, _forgotten):
        connection.execute(update(each).where(each.c.schedule == old).values(schedule=new))


def _masked(value: Any, names: dict[str, str]) -> Any:
    if isinstance(value, dict):
        return {key: _masked(each, names) for key, each in value.items()}
    if isinstance(value, list):
        return [_masked(each, names) for each in value]
    return with_masked_names(value, names) if isinstance(value, str) else value
