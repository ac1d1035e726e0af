"""What the policies promise, worked out from what a user sees. It shares no code with admission, and reads no table."""

from collections import Counter
from dataclasses import dataclass, field

#: Time passes only in ticks. Each wait is a little shorter than one, and a rate's hour is over after six.
TICK, WAIT, HOUR = 700, 600, 6
TRIES, THREADS, BATCH = 2, 2, 4
#: Each limit's concurrency and hourly rate. The last two are shared, and the others are a job's own.
LIMITS = {"render": (1, 6), "index": (2, None), "crm": (2, None), "mail": (2, 5)}
#: For each job, its limits, and the argument by which each is kept apart.
JOBS = {
    "plain": {},
    "apply": {},
    "build": {},
    "render": {"render": "tenant"},
    "push": {"crm": None},
    "sync": {"crm": None, "mail": "tenant"},
    "index": {"index": None, "mail": "tenant"},
}
ORDERED = ("apply", "sync")
#: Runs of one key that may start before another key's turn: those that were admitted already, and one round.
WINDOW = 1 + THREADS


@dataclass(eq=False)
class Run:
    id: int
    job: str
    tenant: str
    account: int
    queue: str
    priority: int
    due: int
    naps: bool = False
    is_poison: bool = False
    state: str = "waiting"
    failures: int = 0
    has_started: bool = False
    was_lost: bool = False
    #: The runs that were dispatched before it with its order key, and have yet to give up their turn.
    behind: set = field(default_factory=set)
    #: Whether a batch with it may start, though it is not full.
    is_ripe: bool = False
    passed_by: Counter = field(default_factory=Counter)
    allowance: int = 0

    @property
    def places(self):
        return [(name, by and getattr(self, by)) for name, by in JOBS[self.job].items()]

    @property
    def order(self):
        return (self.job, self.account) if self.job in ORDERED else None

    @property
    def line(self):
        return self.job, self.tenant, self.queue


class Model:
    def __init__(self):
        self.now, self.runs, self.limits = 0, {}, dict(LIMITS)
        #: The batches whose function has yet to return. Most have one run.
        self.at_work = []
        self.starts, self.paused, self.postponed, self.turns = [], set(), {}, {}
        self.seen = Counter()

    def add(self, run):
        self.runs[run.id] = run
        run.behind = {each for each in self._of_its_order(run) if each.state not in ("done", "cancelled")}

    def retry(self, run):
        run.state, run.failures, run.due, run.was_lost = "waiting", 0, self.now, False

    def end(self, run, state):
        run.state = state
        if state != "failed":
            self.turns = {key: each for key, each in self.turns.items() if each is not run}
            for each in self.runs.values():
                each.behind.discard(run)

    def fail(self, run, *, for_good=False):
        run.failures += 1
        if for_good or run.failures >= TRIES:
            self.end(run, "failed")
        else:
            self.wait(run, 1)

    def wait(self, run, ticks):
        run.state, run.due = "waiting", self.now + ticks

    def start(self, batch):
        first = batch[0]
        for run in batch:
            assert self._is_due(run), f"{run} is not due"
            assert not (why := self._obstacle(run)), f"{why}: {run}"
        assert len(batch) <= (BATCH if first.job == "index" else 1), "batch: too large"
        assert len({each.line for each in batch}) == 1, "batch: of several keys or queues"
        if first.job == "index":
            assert any(each.is_ripe for each in batch), f"batch: did not wait for more: {batch}"
        if first.job == "build" and not first.was_lost:
            self._take_a_turn(first)
        for run in batch:
            run.state, run.has_started, run.allowance = "running", True, 0
            run.passed_by.clear()
        self.turns[first.order] = first
        self.at_work.append(batch)
        self.starts += [(place, self.now) for place in first.places]
        self.seen.update([first.job, *["full batch"] * (len(batch) == BATCH)])

    def note_ripe_batches(self):
        for run in (waiting := self._waiting("index")):
            line = [each for each in waiting if each.line == run.line]
            run.is_ripe |= len(line) >= BATCH or any(each.due < self.now or each.has_started for each in line)

    def allow_for_a_stale_view(self):
        """A worker that has not looked lately may not know of a key, or of a higher priority."""
        for run in self._waiting("build"):
            run.allowance += WINDOW

    def must_start(self):
        """The runs that nothing keeps waiting, for certain."""
        return [
            run
            for run in self.runs.values()
            if self._is_due(run)
            and not self._obstacle(run)
            and (run.job != "index" or run.due < self.now or run.was_lost)
            if not any(each.state in ("waiting", "failed") and each.id < run.id for each in self._of_its_order(run))
        ]

    def _obstacle(self, run):
        if run.order and (run.behind or self.turns.get(run.order, run) is not run):
            return "order: it passes another"
        if run.order and any(each[0].order == run.order for each in self.at_work):
            return "order: two at once"
        for place in run.places:
            (name, _), (concurrency, rate) = place, self.limits[place[0]]
            if name in self.paused or self.now < max(self.postponed.get(it, 0) for it in (place, (name, None))):
                return f"stop: {name} is paused or postponed"
            if sum(place in each[0].places for each in self.at_work) >= concurrency:
                return f"concurrency: over that of {name}"
            if rate and sum(it == place and self.now - at < HOUR for it, at in self.starts) >= rate:
                return f"rate: over that of {name}"
        return None

    def _take_a_turn(self, run):
        for other in (each for each in self._waiting("build") if each.queue == run.queue and not each.was_lost):
            if other.tenant == run.tenant and other.priority == run.priority:
                other.passed_by.clear()
            elif other.priority >= run.priority:
                what = "priority" if other.priority > run.priority else f"turns of {run.tenant}"
                other.passed_by[what] += 1
                assert other.passed_by[what] <= WINDOW + 2 + other.allowance, f"{what}: {other} is passed over"

    def _is_due(self, run):
        return run.state == "waiting" and run.due <= self.now

    def _waiting(self, job):
        return [run for run in self.runs.values() if run.job == job and self._is_due(run)]

    def _of_its_order(self, run):
        return [each for each in self.runs.values() if run.order and each.order == run.order and each is not run]
