"""One round of admission, for the jobs that share limits: from their lines' fronts, all that there is room for."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from functools import lru_cache, partial
from itertools import islice
from typing import Any, NamedTuple

from sqlalchemy import Text
from sqlalchemy.orm import Session

from taskflow.admission.fronts import Front, Fronts, Line
from taskflow.admission.order import next_in_order
from taskflow.admission.places import Buckets, Places, buckets_of
from taskflow.admission.policy import Bucket, Situation
from taskflow.admission.rekeying import is_outdated
from taskflow.admission.turns import Turns
from taskflow.admission.window import MOST, TICK, Window
from taskflow.database import try_lock
from taskflow.database.for_each import ForEach
from taskflow.jobs.definition import Job, known_jobs
from taskflow.jobs.limit_keys import PREFIX, current_spelling, is_bare
from taskflow.ledger import shared_limits
from taskflow.ledger.bookmarks import LONG_AGO
from taskflow.ledger.gating import let_in
from taskflow.ledger.leases import WORKER, live_processes
from taskflow.ledger.limit_tables import shared_name
from taskflow.ledger.lines import Waiter, fronts, read_lines
from taskflow.ledger.messages.redis_queues import Message
from taskflow.ledger.pauses import paused_queues
from taskflow.ledger.run_keys import keys_in
from taskflow.ledger.tables import runs
from taskflow.ledger.watermarks import oldest_of, watermarks

BATCH = 1000
MAX_LINES = 5000
PAGE = 256
#: So many more lines are read than there is room for, since a front may have changed after it was seen.
SPARE_LINES = 20
_ANY_WAITING = ForEach(
    lambda name, mark: oldest_of("waiting", name, mark).with_only_columns(runs.c.job), name=Text(), mark=Text()
)


def jobs_at_gates(db: Session) -> list[str]:
    """Those known here of which any run waits at a gate."""
    keys = [{"name": name, "mark": watermarks([name])["waiting_mark"]} for name in known_jobs()]
    return [name for (name,) in _ANY_WAITING.rows(db, keys)]


def sharing_limits_with(job: Job[...]) -> list[Job[...]]:
    """It and the others, also by way of a third."""
    found, limits = {job.name: job}, {each.name for each in job.policies.limits}
    while more := [
        other
        for name, other in (known_jobs().items() if limits else ())
        if name not in found and any(each.name in limits for each in other.policies.limits)
    ]:
        found |= {each.name: each for each in more}
        limits |= {it.name for each in more for it in each.policies.limits}
    return list(found.values())


def lock_name(job_or_limit: str) -> str:
    return f"gate {job_or_limit}"


class Gates:
    """What one worker knows of the lines of some jobs. It is only a hint: each round reads the ledger under a lock."""

    def __init__(self, jobs: Sequence[Job[...]], weights: Mapping[str, int] | None = None) -> None:
        """`weights` are those of the worker's queues, unless it serves all."""
        self.jobs, self._weights = {each.name: each for each in jobs}, weights or {}
        self.fronts = Fronts()
        #: The fronts whose lines need other keys before they can be admitted.
        self.outdated: list[Waiter] = []
        #: In how many seconds after the last round a batch is due.
        self.opens_in: float | None = None
        #: Lines in which a run has ended, and whose front is not known. The run stands for that.
        self._unseen: dict[Line, Front] = {}
        self._full: set[Bucket] = set()
        self._traits = lru_cache(4 * MAX_LINES)(self._traits_of)

    def look(self, db: Session) -> None:
        found = [run for name in self.jobs for run in fronts(db, name)]
        queues = {run.queue for run in found} - paused_queues(db) if found else set()
        if others := queues - self._weights.keys() if self._weights else set():
            # Other workers' queues get places too, or the worker that frees one would always take it again.
            workers = live_processes(db, WORKER) if queues - others else []
            queues -= {queue for queue in others if not any(each.serves(queue) for each in workers)}
        self.fronts = Fronts()
        self.forget_what_is_full()
        for run in found:
            if run.queue in queues:
                self.fronts.put(self._front(run))
        if len(self.fronts) > MAX_LINES:
            self._keep_the_first(Situation(db, self.jobs.values(), MOST))

    def forget_what_is_full(self) -> None:
        self._full.clear()

    def note_an_end(
        self, job: str, gate: str, rate_key: str | None, keys: str | None, order: str | None, queue: str
    ) -> None:
        """A run has given up its places, and others may wait in its line."""
        ended = self._front(Waiter(0, job, gate, rate_key, keys, order, queue, 0, LONG_AGO))
        self._full.difference_update(ended.buckets)
        if ended.line not in self.fronts.by_line:
            # The next run of an order key may count against other limits than the last.
            self._unseen[ended.line] = ended._replace(buckets=()) if order else ended

    def note_claims(self) -> None:
        self._full -= {each for each in self._full if each.policy.counts_until_claimed}

    def may_admit(self) -> bool:
        return any(map(self._may_have_room, self._unseen.values())) or self.fronts.any_outside(self._full)

    def admit(self, db: Session, demand: int = 0) -> list[Message] | None:
        """None means that someone else is at it."""
        situation = Situation(db, self.jobs.values(), demand)
        if not all(try_lock(db, lock_name(each)) for each in sorted([*self.jobs, *map(shared_name, situation.limits)])):
            return None
        for name in situation.limits:
            if (jobs := situation.jobs_under(name)) != situation.standings[name].jobs:
                shared_limits.change(db, name, jobs=jobs)
        places, turns = Places(situation, self._full), Turns(situation)
        for policy in places.policies.values():
            policy.prepare()
        turns.note(taken := self._take(db, places, turns))
        self.opens_in = situation.opens_in
        # A batch has waited for no limit, and at the back its line would get one turn for each pass through a backlog.
        batched = {name for name, job in self.jobs.items() if job.policies.is_only_batched}
        messages = let_in(db, [each.run.id for each in taken if each.run.job in batched], not_before=LONG_AGO)
        messages += let_in(db, [each.run.id for each in taken if not (each.fair_key or each.run.job in batched)])
        for name in {each.run.job for each in taken if each.fair_key}:
            its_own = [each for each in taken if each.fair_key and each.run.job == name]
            messages += _let_in_fairly(db, its_own, places.policy(Window).backs.get(name, LONG_AGO))
        return messages

    def admissible(self, db: Session) -> list[Waiter]:
        """The runs that a round would let in."""
        situation = Situation(db, self.jobs.values())
        return [each.run for each in self._take(db, Places(situation, self._full), Turns(situation), locking=False)]

    def _take(self, db: Session, places: Places, turns: Turns, *, locking: bool = True) -> list[Front]:
        wanted = self._worth_reading(places, turns)
        read: dict[Line, list[Front]] = {line: [] for line in wanted}
        candidates = Fronts()
        for run in self._without_the_outdated(self._read(db, wanted, locking=locking)):
            read.setdefault((front := self._front(run)).line, []).append(front)
            candidates.put(front._replace(line=(str(run.id),)))  # since a line may have several here
        places.count(each.buckets for each in candidates.by_line.values())
        in_order = turns.in_order(candidates, self._weights)
        taken = {each.run.id: each for each in islice((it for it in in_order if places.take(it.buckets)), BATCH)}
        for line, (_, most) in wanted.items():
            self._unseen.pop(line, None)
            if left := [each for each in read[line] if each.run.id not in taken]:
                self.fronts.put(left[0])
            elif len(read[line]) == most and not read[line][-1].run.order_key:
                self.fronts.put(read[line][-1])  # which stands for the next
            else:
                self.fronts.drop(line)
        return list(taken.values())

    def _worth_reading(self, places: Places, turns: Turns) -> dict[Line, tuple[Waiter, int]]:
        """Each line with how many of its runs."""
        unseen = list(islice(filter(self._may_have_room, self._unseen.values()), BATCH))
        places.count(each.buckets for each in unseen)
        chosen = list(filter(self._may_have_room, unseen))
        for source in self.fronts.sources():
            chosen += self._first_with_room(
                self.fronts.in_order(source, partial(turns.last, source), self._full), places
            )
        # A look at many lines must not lock a whole backlog.
        share, one_more = min(max(2 * BATCH // (len(chosen) or 1), 1), BATCH), len(chosen) <= 2 * SPARE_LINES
        fair_keys = Counter(job for job, _ in {(each.run.job, each.fair_key) for each in chosen})
        rooms = (math.ceil(places.room(each.buckets) / fair_keys[each.run.job]) for each in chosen)
        return {it.line: (it.run, min(room, share) + one_more) for it, room in zip(chosen, rooms, strict=True)}

    def _first_with_room(self, in_order: Iterator[Front], places: Places) -> Iterator[Front]:
        promised, spare, found, size = Counter[Bucket](), SPARE_LINES, 0, 1
        while page := list(islice(in_order, size := min(4 * size, PAGE))):
            places.count(each.buckets for each in page)
            for front in filter(self._may_have_room, page):
                fits = True
                for each in front.buckets:
                    promised[each] += 1
                    fits &= promised[each] <= places.left[each]
                if (spare := spare - (not fits)) < 0 or (found := found + 1) > BATCH:
                    return
                yield front

    def _read(self, db: Session, wanted: Mapping[Line, tuple[Waiter, int]], *, locking: bool) -> list[Waiter]:
        found = []
        for name, job in self.jobs.items():
            its_own = [each for each in wanted.values() if each[0].job == name]
            lines = [each for each in its_own if not each[0].order_key]
            found += read_lines(db, name, job.signature.shape, lines, locking=locking)
            if keys := [run.order_key for run, _ in its_own if run.order_key]:
                found += next_in_order(db, name, keys, job.signature.shape)
        return found

    def _without_the_outdated(self, found: list[Waiter]) -> list[Waiter]:
        """Nor the runs that might overtake one, since it is not known yet whose line it belongs in."""
        outdated = {self._front(run).line: run for run in found if self._traits(*run[1:-1]).is_outdated}
        if not outdated:
            return found
        self.outdated += outdated.values()
        held = {
            it.job
            for it in outdated.values()
            if self.jobs[it.job].policies.order_key or is_bare(it.gate) or is_bare(it.rate_key)
        }
        return [run for run in found if run.job not in held and self._front(run).line not in outdated]

    def _keep_the_first(self, situation: Situation) -> None:
        """Those that have room, in their order, and then the others."""
        (places := Places(situation)).count(each.buckets for each in self.fronts.by_line.values())
        in_order = Turns(situation).in_order(self.fronts, self._weights)
        for each in sorted(in_order, key=lambda it: not places.room(it.buckets))[MAX_LINES:]:
            self.fronts.drop(each.line)

    def _may_have_room(self, front: Front) -> bool:
        return self._full.isdisjoint(front.buckets)

    def _front(self, run: Waiter) -> Front:
        line, buckets, fair_key, _ = self._traits(*run[1:-1])
        return Front(run.run_at, run.id, line, run, buckets, fair_key)

    def _traits_of(self, *alike: Any) -> "_Traits":
        job = self.jobs[(run := Waiter._make((0, *alike, LONG_AGO))).job]
        line = (run.job, current_spelling(run.order_key)) if run.order_key else (run.job, run.gate, run.line)
        fair_key = job.policies.fair_key and keys_in(run.keys).fair
        # Without its prefix, since it is stored as the last turn and need never be decrypted.
        bare_key = current_spelling(fair_key).removeprefix(PREFIX) if fair_key else ""
        return _Traits(line, buckets_of(job, run), bare_key, is_outdated(job, run))


class _Traits(NamedTuple):
    """What the runs of a line have in common, if they have one priority."""

    line: Line
    buckets: Buckets
    fair_key: str
    is_outdated: bool


def _let_in_fairly(db: Session, taken: list[Front], back: datetime) -> list[Message]:
    """Each key's first run goes ahead of any key's second, however much older that is."""
    firsts = {each.fair_key: each.run.id for each in reversed(taken)}
    ahead = let_in(db, list(firsts.values()), not_before=back)
    others = [each.run.id for each in taken if firsts[each.fair_key] != each.run.id]
    return ahead + let_in(db, others, not_before=max((each.run_at for each in ahead), default=back) + TICK)


def all_gates(names: Iterable[str]) -> list[Gates]:
    found: list[Gates] = []
    for name in names:
        if not any(name in each.jobs for each in found):
            found.append(Gates(sharing_limits_with(known_jobs()[name])))
    return found
