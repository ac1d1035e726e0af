"""The planner: every due slot gets a run, or a row that says why not, as the entry's cursor passes it."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from itertools import chain, groupby
from typing import Any

from sqlalchemy import ColumnElement, Row, bindparam, func, select, update
from sqlalchemy.orm import Session

from taskflow.database import reading, transaction
from taskflow.database.errors import affects_every_row
from taskflow.database.schema import among, unindexed
from taskflow.ledger.entry_order import leaders, unblock_older
from taskflow.ledger.misfits import skip_stranded_slots
from taskflow.ledger.pauses import all_pauses
from taskflow.ledger.requests import Request, record
from taskflow.ledger.series import Series
from taskflow.ledger.tables import TAKES_SLOT, runs, stopping
from taskflow.ledger.transitions import EXPIRY_BATCH, expire
from taskflow.schedule.catalogue import added_entry
from taskflow.schedule.decisions import HICCUP, LiveRun, Pass, Start, decide, obstacle
from taskflow.schedule.entry import Entry
from taskflow.schedule.skips import Skips, record_skips
from taskflow.schedule.tables import entries
from taskflow.schedule.timing import stored_timing

log = logging.getLogger(__name__)
MAX_ENTRIES = 2000
MAX_SLOTS = 20_000

EntryRow = Row[*tuple[Any, ...]]
#: Gives the entry to plan a row by, or None to leave the row alone.
Define = Callable[[EntryRow], Entry | None]


@dataclass
class Plan:
    """What one pass recorded."""

    requests: list[Request] = field(default_factory=list)
    skips: list[Skips] = field(default_factory=list)
    run_ids: list[int] = field(default_factory=list)
    unfinished: bool = False


def plan_due(defined: Mapping[str, Entry], now: datetime) -> Plan:
    """Plan the due entries whose stored times match these definitions. Any number of beats may at once."""
    with reading() as db:
        found = db.execute(select(entries).where(entries.c.next_slot <= now).order_by(entries.c.next_slot)).all()
    names = [row.name for row in found if row.command or definition_of(row, defined)]
    return plan_named(names, lambda row: definition_of(row, defined), now, wait=False)


def definition_of(row: EntryRow, defined: Mapping[str, Entry]) -> Entry | None:
    """None if this process has no such entry, or has other times for it."""
    entry = added_entry(row) if row.command else defined.get(row.name)
    return entry if entry and entry.timing.stored == row.timing else None


def plan_named(names: Sequence[str], definition: Define, now: datetime, *, wait: bool) -> Plan:
    total = Plan()
    for start in range(0, len(names), MAX_ENTRIES):
        _plan_names(total, names[start : start + MAX_ENTRIES], definition, now, wait=wait)
    return total


def _plan_names(total: Plan, names: Sequence[str], definition: Define, now: datetime, *, wait: bool) -> None:
    """Together if that works, and else in halves, so that an entry whose rows are locked holds up no other."""
    these = (entries.c.next_slot <= now) & entries.c.name.in_(names)
    try:
        while True:
            with transaction() as db:
                plan = plan_rows(db, lock_entries(db, these, wait=wait), definition, now)
            total.requests += plan.requests
            total.skips += plan.skips
            total.run_ids += plan.run_ids
            if not plan.unfinished:
                return
    except Exception as error:
        if len(names) == 1 or affects_every_row(error):
            raise
    try:
        _plan_names(total, names[: len(names) // 2], definition, now, wait=wait)
    finally:
        _plan_names(total, names[len(names) // 2 :], definition, now, wait=wait)


def lock_entries(db: Session, which: ColumnElement[bool], *, wait: bool) -> Sequence[EntryRow]:
    return db.execute(select(entries).where(which).order_by(entries.c.name).with_for_update(skip_locked=not wait)).all()


def plan_rows(db: Session, rows: Sequence[EntryRow], definition: Define, now: datetime) -> Plan:
    """Plan locked entries by their stored times, and move their cursors, all in the caller's transaction."""
    plan = Plan()
    if not rows:
        return plan
    defined = {row.name: entry for row in rows if (entry := definition(row))}
    limited = {name: each.block_seconds for name, each in defined.items() if each.block_seconds}
    unblock_older(db, {name: now - timedelta(seconds=seconds) for name, seconds in limited.items()})
    _skip_expired(db, [name for name, each in defined.items() if each.expires_seconds])
    pauses, live, taken = all_pauses(db), blockers(db, list(defined)), _backfilled(db, list(defined))
    # Such an entry loses one of two slots anyway, and the later one has the arguments of today's code.
    skipping = [name for name, each in defined.items() if each.overlap == "skip" and not obstacle(each, pauses)]
    due = {row.name for row in rows if row.next_slot and row.next_slot <= now}.intersection(skipping, live)
    if due and skip_stranded_slots(db, [live[name].id for name in due]):
        live = blockers(db, list(defined))
    cursors: dict[str, dict[str, Any]] = {}
    for row in rows:
        if (entry := defined.get(row.name)) is None:
            continue
        upcoming = stored_timing(row.timing).slots(row.planned_until)
        slots, following = _split(upcoming, now)
        more_due = following is not None and following <= now
        plan.unfinished |= more_due
        verdicts = decide(entry, slots, now, pauses=pauses, live=live.get(row.name), more_due=more_due) if slots else []
        last_skip = _add(plan, entry, row, slots, verdicts, taken[row.name])
        until = slots[-1] if more_due else max(now, row.planned_until)
        cursors[row.name] = {"entry": row.name, "planned_until": until, "next_slot": following, "last_skip": last_skip}
    for name, run_id in record_skips(db, plan.skips).items():
        cursors[name]["last_skip"] = run_id
    plan.run_ids = record(db, plan.requests)
    if cursors:
        db.connection().execute(update(entries).where(entries.c.name == bindparam("entry")), list(cursors.values()))
    return plan


def blockers(db: Session, names: Sequence[str]) -> dict[str, LiveRun]:
    """The runs that are live, or whose thread has yet to stop. It reads a few, however long a catch-up is."""
    leading = db.execute(select(*leaders(entries.c.name)).where(entries.c.name.in_(names))).all()
    # Read second, since a run passes from the live ones to these.
    ids = [*filter(None, chain.from_iterable(leading)), *db.scalars(select(stopping.c.run_id))]
    columns = select(runs.c.schedule, runs.c.id, runs.c.in_turn, runs.c.slot, runs.c.created_at)
    these = columns.where(among(runs.c.id, "ids", ids), ~runs.c.may_overlap, unindexed(runs.c.schedule).in_(names))
    found: dict[str, LiveRun] = {}
    for run in db.execute(these.order_by(runs.c.id)) if ids else ():
        first = found.setdefault(run.schedule, LiveRun(run.id, catching_up=False))
        if run.in_turn and run.slot and run.created_at - run.slot > HICCUP:
            found[run.schedule] = first._replace(catching_up=True)
    return found


def _skip_expired(db: Session, names: Sequence[str]) -> None:
    """No worker may be there to do it, and a run that will never start must not block a fresh slot."""
    while names and expire(db, among(unindexed(runs.c.schedule), "names", names)) == EXPIRY_BATCH:
        pass


def _split(upcoming: Iterator[datetime], now: datetime) -> tuple[list[datetime], datetime | None]:
    """The slots that are due, up to a bound, and the one after them."""
    due: list[datetime] = []
    for slot in upcoming:
        if slot > now or len(due) == MAX_SLOTS:
            return due, slot
        due.append(slot)
    return due, None


def _add(
    plan: Plan, entry: Entry, row: EntryRow, slots: list[datetime], verdicts: list[Start | Pass], taken: set[datetime]
) -> int | None:
    """Add the entry's runs and skips to the plan. Returns the row of skips that is still open, if any is."""
    extends: int | None = row.last_skip
    pairs = [(slot, None if slot in taken else verdict) for slot, verdict in zip(slots, verdicts, strict=True)]
    for verdict, group in groupby(pairs, key=lambda pair: pair[1]):
        alike = [slot for slot, _ in group]
        if isinstance(verdict, Start):
            try:
                plan.requests += [entry.request(slot, **vars(verdict)) for slot in alike]
            except Exception as error:  # one bad entry stops no other
                log.exception("Entry %s could not be queued.", entry.name)
                verdict = Pass(f"Its run could not be queued: {type(error).__name__}. The beat's log says more.")
        if isinstance(verdict, Pass):
            series = Series(alike[0], alike[-1], len(alike))
            plan.skips.append(Skips(entry, series, verdict, extends, is_last=alike[-1] == slots[-1]))
        extends = None
    return extends


def _backfilled(db: Session, names: Sequence[str]) -> dict[str, set[datetime]]:
    """The slots beyond each cursor that have a run already."""
    found: dict[str, set[datetime]] = defaultdict(set)
    beyond = (runs.c.schedule == entries.c.name) & (runs.c.slot > entries.c.planned_until) & TAKES_SLOT
    # A subquery for each entry, because a join could be planned as a scan of all history.
    first = select(func.min(runs.c.slot)).where(beyond).scalar_subquery()
    for name, slot in db.execute(select(entries.c.name, first).where(entries.c.name.in_(names))).all():
        if slot:
            found[name] = set(
                db.scalars(select(runs.c.slot).where(runs.c.schedule == name, runs.c.slot >= slot, TAKES_SLOT))
            )
    return found
