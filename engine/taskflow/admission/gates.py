"""One round of admission, for the jobs that share limits: from their lines' fronts, all that there is room for."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from itertools import chain

from sqlalchemy import Text, select
from sqlalchemy.orm import Session

from taskflow.admission.order import next_in_order
from taskflow.admission.places import BucketsOf, Places
from taskflow.admission.policy import Bucket, Situation
from taskflow.admission.rekeying import is_outdated
from taskflow.admission.turns import Turns
from taskflow.admission.window import TICK, Window
from taskflow.database import try_lock
from taskflow.database.for_each import ForEach
from taskflow.jobs.definition import Job, known_jobs
from taskflow.jobs.limit_keys import current_spelling, is_bare
from taskflow.ledger import shared_limits
from taskflow.ledger.gating import let_in
from taskflow.ledger.leases import WORKER, live_processes
from taskflow.ledger.limit_tables import shared_name
from taskflow.ledger.lines import Waiter, fronts, read_lines
from taskflow.ledger.messages.redis_queues import Message
from taskflow.ledger.pauses import paused_queues
from taskflow.ledger.tables import GATED, runs

BATCH = 1000
MAX_LINES = 5000
PAGE = 250
#: So many more lines are read than there is room for, since a front may have changed after it was seen.
SPARE_LINES = 20
_LONG_AGO = datetime.min.replace(tzinfo=UTC)
_ANY_WAITING = ForEach(
    lambda name: select(runs.c.job).where(GATED, runs.c.job == name, runs.c.awaits_limit).limit(1), name=Text()
)
Line = tuple[str, ...]


def jobs_at_gates(db: Session) -> list[str]:
    """Those known here of which any run waits at a gate."""
    return [name for (name,) in _ANY_WAITING.rows(db, [{"name": name} for name in known_jobs()])]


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
        #: For each line, the run that was last seen at its front.
        self.fronts: dict[Line, Waiter] = {}
        #: The fronts whose lines need other keys before they can be admitted.
        self.outdated: list[Waiter] = []
        #: In how many seconds after the last round a batch is due.
        self.opens_in: float | None = None
        self._buckets_of, self._full = BucketsOf(jobs), set[Bucket]()

    def look(self, db: Session) -> None:
        found = [run for name in self.jobs for run in fronts(db, name)]
        queues = {run.queue for run in found} - paused_queues(db) if found else set()
        if others := queues - self._weights.keys() if self._weights else set():
            # Other workers' queues get places too, or the worker that frees one would always take it again.
            workers = live_processes(db, WORKER) if queues - others else []
            queues -= {queue for queue in others if not any(each.serves(queue) for each in workers)}
        found = [run for run in found if run.queue in queues]
        self._buckets_of.clear()
        self.forget_what_is_full()
        if len(found) > MAX_LINES:
            situation = Situation(db, self.jobs.values())
            found = list(Turns(situation).in_order(found, self._weights))
            (places := Places(situation, self._buckets_of)).count(found)
            found.sort(
                key=lambda run: any(each in places.full for each in places.buckets_of(run) if each.policy is not Window)
            )
        self.fronts = {_line_of(run): run for run in found[:MAX_LINES]}

    def forget_what_is_full(self) -> None:
        self._full.clear()

    def note_an_end(
        self, job: str, gate: str, rate_key: str | None, keys: str | None, order: str | None, queue: str
    ) -> None:
        """A run has given up its places, and others may wait in its line."""
        unseen = Waiter(0, job, gate, rate_key, keys, order, queue, 0, _LONG_AGO)
        self._full.difference_update(self._buckets_of(unseen))
        self.fronts.setdefault(_line_of(unseen), unseen)

    def note_claims(self) -> None:
        self._full -= {each for each in self._full if each.policy.counts_until_claimed}

    def may_admit(self) -> bool:
        return any(map(self._may_have_room, self.fronts.values()))

    def admit(self, db: Session, demand: int = 0) -> list[Message] | None:
        """None means that someone else is at it."""
        situation = Situation(db, self.jobs.values(), demand)
        if not all(try_lock(db, lock_name(each)) for each in sorted([*self.jobs, *map(shared_name, situation.limits)])):
            return None
        for name in situation.limits:
            if (jobs := situation.jobs_under(name)) != situation.standings[name].jobs:
                shared_limits.change(db, name, jobs=jobs)
        places, turns = Places(situation, self._buckets_of, self._full), Turns(situation)
        for policy in places.policies.values():
            policy.prepare()
        taken = self._take(db, places, turns)
        turns.note(taken)
        self.opens_in = situation.opens_in
        fair = {name for name, job in self.jobs.items() if job.policies.fair_key}
        messages = let_in(db, [run.id for run in taken if run.job not in fair])
        for name in fair:
            back = places.policy(Window).backs.get(name, _LONG_AGO)
            # Each key's first run goes ahead of any key's second, however much older that is.
            firsts = {turns.key_of(run): run.id for run in reversed(taken) if run.job == name}
            messages += (ahead := let_in(db, list(firsts.values()), not_before=back))
            others = {run.id for run in taken if run.job == name}.difference(firsts.values())
            messages += let_in(db, list(others), not_before=max((each.run_at for each in ahead), default=back) + TICK)
        return messages

    def admissible(self, db: Session) -> list[Waiter]:
        """The runs that a round would let in."""
        situation = Situation(db, self.jobs.values())
        return self._take(db, Places(situation, self._buckets_of, self._full), Turns(situation), locking=False)

    def _take(self, db: Session, places: Places, turns: Turns, *, locking: bool = True) -> list[Waiter]:
        wanted = self._worth_reading(places, turns)
        found = self._without_the_outdated(self._read(db, wanted, locking=locking))
        places.count(found)
        taken: dict[int, Waiter] = {}
        for run in turns.in_order(found, self._weights):
            if len(taken) < BATCH and places.take(run):
                taken[run.id] = run
        by_line: dict[Line, list[Waiter]] = defaultdict(list)
        for run in found:
            by_line[_line_of(run)].append(run)
        for line, (_, most) in wanted.items():
            read = by_line[line]
            if front := next((run for run in read if run.id not in taken), None):
                self.fronts[line] = front
            elif len(read) == most and not read[-1].order_key:
                self.fronts[line] = read[-1]  # which stands for the next
            else:
                del self.fronts[line]
        return list(taken.values())

    def _worth_reading(self, places: Places, turns: Turns) -> dict[Line, tuple[Waiter, int]]:
        """Each line with how many of its runs."""
        open_ones = list(filter(self._may_have_room, self.fronts.values()))
        unseen = [run for run in open_ones if not run.id][:BATCH]
        places.count(run for run in unseen if not run.order_key)
        seen = (
            self._first_with_room(each, places) for each in turns.by_source(run for run in open_ones if run.id).values()
        )
        chosen = [*chain(*seen), *(run for run in unseen if run.order_key or places.room(run))]
        # A look at many lines must not lock a whole backlog.
        share, one_more = max(2 * BATCH // (len(chosen) or 1), 1), len(chosen) <= PAGE // 2
        fair_keys = Counter(job for job, _ in {(run.job, turns.key_of(run)) for run in chosen})
        wanted = {}
        for run in chosen:
            most = (
                1 if run.order_key else min(math.ceil(places.room(run) / fair_keys[run.job]), share, BATCH) + one_more
            )
            wanted[_line_of(run)] = run, most
        return wanted

    def _first_with_room(self, in_order: list[Waiter], places: Places) -> Iterator[Waiter]:
        promised, spare, found = Counter[Bucket](), SPARE_LINES, 0
        for start in range(0, len(in_order), PAGE):
            places.count(page := list(filter(places.may_have_room, in_order[start : start + PAGE])))
            for run in filter(places.may_have_room, page):
                buckets = places.buckets_of(run)
                spare -= any(promised[each] >= places.left[each] for each in buckets)
                if spare < 0 or (found := found + 1) > BATCH:
                    return
                for each in buckets:
                    promised[each] += 1
                yield run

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
        outdated = {_line_of(run): run for run in found if is_outdated(self.jobs[run.job], run)}
        if not outdated:
            return found
        self.outdated += outdated.values()
        held = {
            it.job
            for it in outdated.values()
            if self.jobs[it.job].policies.order_key or is_bare(it.gate) or is_bare(it.rate_key)
        }
        return [run for run in found if run.job not in held and _line_of(run) not in outdated]

    def _may_have_room(self, run: Waiter) -> bool:
        """The next run of an order key may count against other limits than the last."""
        return bool(run.order_key and not run.id) or self._full.isdisjoint(self._buckets_of(run))


def _line_of(run: Waiter) -> Line:
    return (run.job, current_spelling(run.order_key)) if run.order_key else (run.job, run.gate, run.line)


def all_gates(names: Iterable[str]) -> list[Gates]:
    found: list[Gates] = []
    for name in names:
        if not any(name in each.jobs for each in found):
            found.append(Gates(sharing_limits_with(known_jobs()[name])))
    return found
