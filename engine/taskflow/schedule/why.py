"""What became of an entry's slots: its history, and a plain answer to "why didn't it run?" for any time."""

from dataclasses import dataclass, replace
from datetime import datetime, timedelta, tzinfo
from functools import partial
from itertools import takewhile

from sqlalchemy import select
from sqlalchemy.orm import Session

from taskflow import clock
from taskflow.database import reading
from taskflow.database.schema import among
from taskflow.history import Run, read_runs
from taskflow.ledger.leases import BEAT, live_processes
from taskflow.ledger.pauses import all_pauses
from taskflow.ledger.retention import last_pruned_slot
from taskflow.ledger.tables import DONE, LIVE, SKIPPED, TAKES_NO_SLOT, TAKES_SLOT, Cause, forgotten, runs, state_is
from taskflow.schedule import cron
from taskflow.schedule.backfilling import TAG
from taskflow.schedule.catalogue import find_entry
from taskflow.schedule.decisions import HICCUP, present_obstacle
from taskflow.schedule.entry import Entry
from taskflow.schedule.spelling import UnclearTime, local, local_and_utc, read_span
from taskflow.schedule.tables import entries
from taskflow.schedule.whole_days import UPCOMING, fates_of_slots, in_sum

#: No zone has moved its clocks by more, short of changing the date.
_CLOCK_CHANGE = timedelta(hours=3)
TRIGGERED = TAKES_NO_SLOT & runs.c.slot.is_(None) & runs.c.cause.is_distinct_from(Cause.BACKFILLED.value)


@dataclass(frozen=True)
class Answer:
    entry: str
    at: datetime
    #: A run's state, or `missed`, `moved`, `no slot`, `upcoming`, `pruned` or `not scheduled yet`.
    #: For a day, that of its first slot that went otherwise than well, or else of its latest.
    verdict: str
    explanation: str
    run_id: int | None = None


def past_slots(db: Session, entry: str, *, limit: int, before: datetime | None = None) -> list[Run]:
    """Each once, latest first, whenever it came to run. Pass the `place` of a page's last run as `before` for more."""
    slot, created_at = runs.c.slot, runs.c.created_at
    ids: list[int] = []
    # Each kind is in this order in an index.
    for kind, time in ((TAKES_SLOT, slot), (TAKES_NO_SLOT & slot.is_not(None), slot), (TRIGGERED, created_at)):
        latest = select(runs.c.id).where(runs.c.schedule == entry, kind, *([time < before] if before else []))
        ids += db.scalars(latest.order_by(slot.desc(), runs.c.id.desc()).limit(limit))
    found = read_runs(db, among(runs.c.id, "ids", ids), limit=len(ids)) if ids else []
    return sorted(found, key=place, reverse=True)[:limit]


def place(run: Run) -> datetime:
    """A triggered run has no slot, and stands where it was asked for."""
    return run.slot or run.created_at


def why(name: str, at: datetime | None = None) -> Answer:
    """What became of the entry at that time. With no time, of its latest slot."""
    now = clock.now()
    with reading() as db:
        entry = find_entry(db, name)
        at = clock.aware(at or entry.timing.latest_slot(now) or now)
        return _Inquiry(db, entry, now).about(at.replace(microsecond=0))


def why_as_typed(entry: Entry, text: str, *, otherwise: tzinfo | None = None) -> Answer:
    """For a time as `read_span` takes it. One that the clocks skipped or repeated has an answer if a slot was moved."""
    try:
        first, last = read_span(text, entry.timing.zone, otherwise=otherwise)
        if first == last:
            return why(entry.name, first)
        with reading() as db:
            return _Inquiry(db, entry, clock.now()).about_day(first, last, otherwise or entry.timing.zone)
    except UnclearTime as unclear:
        for instant in unclear.readings:
            if (answer := why(entry.name, instant)).verdict == "moved":
                return answer
        raise


class _Inquiry:
    def __init__(self, db: Session, entry: Entry, now: datetime) -> None:
        self.db = db
        self.entry = entry
        self.now = now
        self.stored = db.execute(select(entries).where(entries.c.name == entry.name)).first()
        self._local, self._both = (partial(spell, zone=entry.timing.zone) for spell in (local, local_and_utc))

    def about(self, at: datetime) -> Answer:
        timing = self.entry.timing
        is_slot = any(timing.slots_within(at, at))
        if run := self._record_of(at, is_slot):
            return self._from_run(at, run)
        if is_slot:
            return self._unrecorded(at)
        if moved := self._moved(at):
            return moved
        text = f"{self._both(at)} is no slot of this entry ({timing.words()}, {timing.timezone})."
        if len({(at + shift).astimezone(timing.zone).utcoffset() for shift in (-_CLOCK_CHANGE, _CLOCK_CHANGE)}) > 1:
            text += " Daylight saving changed the clocks about then."
        return self._no_slot(at, at, text)

    def about_day(self, first: datetime, last: datetime, zone: tzinfo) -> Answer:
        timing, day = self.entry.timing, f"{first.astimezone(zone):%Y-%m-%d} ({zone})"
        if not (fates := fates_of_slots(self.db, self.entry, first, last, self.now)):
            return self._no_slot(first, last, f"{day} has no slot of this entry ({timing.words()}, {timing.timezone}).")
        if len(fates) == 1:
            return self.about(*fates)
        amiss = [slot for slot, fate in fates.items() if fate not in (DONE, UPCOMING)]
        done = [slot for slot, fate in fates.items() if fate == DONE]
        which = "The first that is not done" if amiss else "The latest" if done else "The first"
        answer = self.about(amiss[0] if amiss else done[-1] if done else min(fates))
        text = f"{day} has {len(fates):,} slots: {in_sum(list(fates.values()))}. {which}: {answer.explanation}"
        return replace(answer, explanation=text)

    def _no_slot(self, first: datetime, last: datetime, text: str) -> Answer:
        timing = self.entry.timing
        if self.stored and first < self.stored.since:
            text += f" It has had these times since {self._local(self.stored.since)}."
        if before := timing.latest_slot(first):
            text += f" The slot before it: {self.about(before).explanation}"
        if after := timing.next_slot(last):
            text += f" The slot after it is {self._local(after)}."
        return Answer(self.entry.name, first, "no slot", text)

    def _record_of(self, at: datetime, is_slot: bool) -> Run | None:
        mine = runs.c.schedule == self.entry.name
        ran = read_runs(self.db, mine, TAKES_SLOT, runs.c.slot == at, limit=1)
        exact = (runs.c.slot == at) | (runs.c.last_slot == at)
        # A series from before the times last changed may well have held this time.
        inside = is_slot or (self.stored is not None and at < self.stored.since)
        covers = exact | ((runs.c.slot < at) & (runs.c.last_slot > at)) if inside else exact
        return next(iter(ran or read_runs(self.db, mine, state_is(SKIPPED), covers, limit=1)), None)

    def _from_run(self, at: datetime, run: Run) -> Answer:
        verdict = "missed" if run.cause == Cause.MISSED else run.state
        if run.state == SKIPPED:
            text = f"{self._both(at)} was {verdict}. {run.reason}"
            if at not in (run.slot, run.last_slot) and self.stored and at < self.stored.since:
                text = f"The entry had other times then. If {self._both(at)} was one of them, it was {verdict}. "
                text += str(run.reason)
            if run.slot and run.last_slot and (run.slots or 1) > 1:
                reach = f"from {self._local(run.slot)} to {self._local(run.last_slot)}"
                text += f" That holds for {run.slots:,} slots, {reach}."
            for blocker in read_runs(self.db, runs.c.id == run.blocked_by, LIVE, limit=1) if run.blocked_by else ():
                text += f" Run {blocker.id} is still {blocker.state}. {blocker.reason or ''}".rstrip()
        elif not run.finished_at:
            text = f"{self._both(at)} is run {run.id}, which is {run.state}. {run.reason or ''}".strip()
        elif run.attempt == 0:
            text = f"{self._both(at)} was run {run.id}, which was {run.state} before it started. {run.reason}"
        else:
            ended = f"{run.state} at {self._local(run.finished_at)}"
            text = f"{self._both(at)} ran as run {run.id}: {ended}." + ("" if run.state == DONE else f" {run.reason}")
        if any(tag.startswith(TAG) for tag in run.tags):
            text += " A backfill queued it."
        if asked_for := self._skipped_wall_times(at):
            text += f" Daylight saving moved it here from {asked_for[0]:%H:%M}, which the clocks skipped."
        return Answer(self.entry.name, at, verdict, text, run.id)

    def _unrecorded(self, at: datetime) -> Answer:
        pruned = last_pruned_slot(self.db, self.entry.name)
        was_forgotten = select(forgotten).where(forgotten.c.schedule == self.entry.name, forgotten.c.slot == at)
        beat_alive = bool(live_processes(self.db, BEAT))
        if deleted := self.db.execute(was_forgotten).first():
            ended = "was cancelled before it started" if deleted.unstarted else "failed or was cancelled"
            verdict, text = "pruned", f"had a run that {ended}, and an operator has deleted it."
        elif beat_alive and (self.stored is None or self.stored.timing != self.entry.timing.stored):
            text = "is not a time that the running beat has for this entry. Restart the beat with this code."
            verdict = "not scheduled yet"
        elif at > self.now - HICCUP:
            blocked = present_obstacle(self.entry, all_pauses(self.db))
            verdict, text = "upcoming", "is still to come."
            text += f" As things stand it will be skipped. {blocked}" if blocked else ""
        elif pruned and at <= pruned:
            verdict, text = "pruned", f"is no longer known: the history up to {self._local(pruned)} is pruned."
        elif self.stored is None:
            verdict, text = "missed", "was missed. No beat was alive: none has ever loaded this entry."
        elif at <= self.stored.since:
            text = f"did not run: no beat had this entry, with these times, until {self._local(self.stored.since)}."
            verdict = "not scheduled yet"
        elif at > self.stored.planned_until and beat_alive:
            verdict, text = "missed", "has not been planned yet, although a beat is alive. Its log may say why."
        elif at > self.stored.planned_until:
            verdict, text = "missed", "has not been planned. No beat was alive then, and none has been since."
        else:
            verdict, text = ("no slot", "has no record: a beat with other times for this entry was planning it.")
        return Answer(self.entry.name, at, verdict, f"{self._both(at)} {text}")

    def _moved(self, at: datetime) -> Answer | None:
        """Whether `at` is a reading of a wall time that a clock change skipped or repeated."""
        for instant, wall in self._around(at):
            first, second = cron.readings(wall, self.entry.timing.zone)
            if first != second and at in (first, second):
                change = "skipped" if first > second else "repeated"
                actual = self.about(instant)
                text = f"Daylight saving {change} {wall:%H:%M} in {self.entry.timing.timezone} that day"
                text += f". Its one slot: {actual.explanation}"
                return replace(actual, at=at, verdict="moved", explanation=text)
        return None

    def _skipped_wall_times(self, slot: datetime) -> list[datetime]:
        actual = slot.astimezone(self.entry.timing.zone).replace(tzinfo=None)
        return [wall for instant, wall in self._around(slot) if instant == slot and wall != actual]

    def _around(self, at: datetime) -> list[cron.Occurrence]:
        timing = self.entry.timing
        if not timing.is_fixed_time:
            return []
        return list(takewhile(lambda each: each.instant <= at + _CLOCK_CHANGE, timing.occurrences(at - _CLOCK_CHANGE)))
