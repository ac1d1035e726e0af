"""What becomes of an entry's due slots. Pure: the planner brings the facts and stores the answer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import NamedTuple

from taskflow.base.errors import Refused
from taskflow.hosting import current_host, settings
from taskflow.ledger.pauses import MAINTENANCE
from taskflow.ledger.tables import Cause
from taskflow.schedule.entry import Entry
from taskflow.schedule.spelling import spell_duration

SCHEDULE_PAUSE = "schedule"
#: A beat that is later than this has had an outage, and the catch-up policy applies.
HICCUP = timedelta(seconds=5)
#: The latest slot is not late for this long, since `schedule:run` may start at any point of its minute.
MINUTE = timedelta(seconds=60)
MISSED = "No beat was alive, or it could not reach the database."
EXCLUDED = "No beat was alive then, and the catch-up would have started at a time that the entry excludes."


def entry_pause(name: str, *, by_owner: bool = False) -> str:
    """The name of this entry's pause. Operators have one and its owner another, which each ends alone."""
    return f"owner:{name}" if by_owner else f"entry:{name}"


class LiveRun(NamedTuple):
    """The run that blocks an entry."""

    id: int
    #: Whether the entry is still working through slots that were caught up or backfilled.
    catching_up: bool


@dataclass(frozen=True)
class Start:
    in_turn: bool
    caught_up: bool = False


@dataclass(frozen=True)
class Pass:
    reason: str
    blocker: int | None = None
    cause: Cause | None = None


def obstacle(entry: Entry, pauses: Mapping[str, datetime]) -> tuple[str, datetime | None] | None:
    """Why the entry may not run at all now, and since when."""
    if entry.broken:
        return f"Its job cannot be queued. {entry.broken}", None
    if not entry.runs_here:
        return f"The environment is {settings().app_env}, not {' or '.join(entry.environments)}.", None
    other = pauses_with(entry)
    for pause, applies, reason in (
        (entry_pause(entry.name), True, "The entry was paused."),
        (entry_pause(entry.name, by_owner=True), True, "The entry was paused by its owner."),
        (entry_pause(other or ""), bool(other), f"It stops with {other}, which was paused."),
        (SCHEDULE_PAUSE, not entry.when_paused, "The schedule was paused."),
        (MAINTENANCE, not entry.in_maintenance, "TaskFlow was in maintenance mode."),
    ):
        if applies and pause in pauses:
            return reason, pauses[pause]
    return None


def present_obstacle(entry: Entry, pauses: Mapping[str, datetime]) -> str | None:
    """Its reason, in the present tense."""
    blocked = obstacle(entry, pauses)
    return blocked[0].replace(" was ", " is ") if blocked else None


def pauses_with(entry: Entry) -> str | None:
    """The other entry whose pause stops this one too."""
    other = current_host().paused_with.get(entry.target.job.name) if entry.target.job else None
    return None if other == entry.name else other


def runnable(entry: Entry) -> Entry:
    """For an operator who asks for a run, which no pause holds back."""
    if blocked := obstacle(entry, {}):
        raise Refused(f"{entry.name!r} cannot run here. {blocked[0]}")
    return entry


def decide(
    entry: Entry,
    slots: Sequence[datetime],
    now: datetime,
    *,
    pauses: Mapping[str, datetime],
    live: LiveRun | None,
    more_due: bool = False,
) -> list[Start | Pass]:
    """One decision for each slot. `more_due` says that later slots are due too, so none here is the latest."""
    if blocked := obstacle(entry, pauses):
        reason, since = blocked
        earlier = [slot for slot in slots if since and slot < since]
        rest: list[Start | Pass] = [Pass(reason)] * (len(slots) - len(earlier))
        others = {name: on for name, on in pauses.items() if name != MAINTENANCE}
        if earlier and not obstacle(entry, others):
            # These were owed before maintenance began. Their runs wait for its end, like any other.
            return decide(entry, earlier, now, pauses=others, live=live, more_due=more_due and not rest) + rest
        return [_missed(MISSED) if now - slot > HICCUP else Pass(reason) for slot in earlier] + rest
    outage = now - slots[0] > HICCUP
    wanted = [not outage or _catches_up(entry, now - slot, slot == slots[-1] and not more_due) for slot in slots]
    missed = {slot: _missed(MISSED) for slot, runs in zip(slots, wanted, strict=True) if not runs}
    if outage and entry.timing.excludes(now):
        missed = {slot: _missed(EXCLUDED) for slot in slots if _is_late(slot, now)} | missed
    if entry.expires_seconds:
        reason = f"It expired before a beat could queue it, {spell_duration(entry.expires_seconds)} after its slot."
        stale = (slot for slot in slots if (now - slot).total_seconds() >= entry.expires_seconds)
        missed = dict.fromkeys(stale, _missed(reason)) | missed
    starting = [slot for slot in slots if slot not in missed]
    caught_up = outage and bool(starting) and (len(starting) > 1 or now - starting[0] > MINUTE)
    verdict: Start | Pass
    if caught_up or entry.overlap != "skip":
        verdict = Start(in_turn=True)
    elif live is None:
        verdict = Start(in_turn=len(starting) > 1)
    elif live.catching_up and entry.catch_up == "all":
        verdict = Start(in_turn=True)  # no slot is dropped in order to catch up on older ones
    else:
        verdict = Pass(f"Run {live.id} was still live.", live.id)
    late = replace(verdict, caught_up=True) if isinstance(verdict, Start) else verdict
    return [missed.get(slot) or (late if _is_late(slot, now) else verdict) for slot in slots]


def _missed(reason: str) -> Pass:
    return Pass(reason, cause=Cause.MISSED)


def _is_late(slot: datetime, now: datetime) -> bool:
    return now - slot > HICCUP and slot < now.replace(second=0, microsecond=0)


def _catches_up(entry: Entry, lateness: timedelta, is_latest: bool) -> bool:
    if lateness <= HICCUP and is_latest:
        return True
    if entry.catch_up_seconds is not None and lateness.total_seconds() > entry.catch_up_seconds:
        return False
    return entry.catch_up == "all" or (is_latest and (entry.catch_up == "latest" or lateness <= MINUTE))
