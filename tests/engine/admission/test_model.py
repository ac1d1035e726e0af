"""Workers, jobs and an operator take random steps, and each start must keep every policy's promise.

MODEL_SEEDS=200 tries that many seeds.
"""

import os
import random
from datetime import timedelta

import pytest
from sqlalchemy import bindparam, select, update

from taskflow import Limit, Permanent, Postpone, Refused, broker, current_run, job, result_of
from taskflow.database import reading, transaction
from taskflow.database.schema import db_now
from taskflow.ledger import shared_limits
from taskflow.ledger.limit_tables import keys, starts
from taskflow.ledger.tables import leases, runs
from taskflow.ledger.workflow_tables import steps
from taskflow.operations import control
from taskflow.worker.rescue import rescue
from tests.support.admission_model import BATCH, JOBS, LIMITS, THREADS, TICK, TRIES, WAIT, Model, Run
from tests.support.site import configure

STEPS = 200
SEEDS = int(os.environ.get("MODEL_SEEDS", "0"))
TIMES = [(runs, "run_at"), (runs, "created_at"), (starts, "counts_until"), (keys, "postponed_until"), (steps, "until")]
STATES = {"queued": "waiting", "suspended": "waiting"}


def terms(name):
    concurrency, rate = LIMITS[name]
    return {"concurrency": concurrency, "rate": rate and f"{rate}/hour"}


CRM, MAIL = Limit("crm", **terms("crm")), Limit("mail", **terms("mail")).by("tenant")
OPTIONS = {
    "plain": {},
    "apply": {"order_key": "account"},
    "build": {"fair_key": "tenant"},
    "render": {"concurrency_key": "tenant", "rate_key": "tenant", **terms("render")},
    "push": {"limits": [CRM]},
    "sync": {"order_key": "account", "fair_key": "tenant", "limits": [CRM, MAIL]},
}


class World:
    def __init__(self, parts, seed):
        random.seed(seed)
        self.parts, self.dice, self.model, self.is_calm = parts, random.Random(seed), Model(), False
        usual = {"tries": TRIES, "backoff": WAIT}
        self.jobs = {name: job(name, **usual, **options)(self._one()) for name, options in OPTIONS.items()}
        limits = [MAIL.by(lambda items: items)]
        index = job("index", **usual, **terms("index"), batch=BATCH, batch_wait=WAIT, limits=limits)
        self.jobs["index"] = index(self._many())
        self.workers = [self._worker() for _ in range(3)]
        #: The runs of killed workers. The batch that is being executed, and how each of its runs has ended.
        self.lost, self.batch, self.endings = [], [], []

    # The jobs.

    def _one(self):
        def one(tenant: str, account: int) -> int:
            [run] = self.batch
            if run.naps:
                self.endings = ["suspended"]
                current_run().sleep("nap", WAIT)
            self.endings = [self._ending(run)]
            if isinstance(value := self._value(run, *self.endings), Exception):
                raise value
            return value

        return one

    def _many(self):
        def many(items: list[str]) -> list[int | Exception]:
            assert items == [each.tenant for each in self.batch]
            if any(each.is_poison for each in self.batch):
                self.endings = ["split" if len(items) > 1 else "fails"] * len(items)
                raise ValueError("poison")
            self.endings = list(map(self._ending, self.batch))
            return list(map(self._value, self.batch, self.endings))

        return many

    def _ending(self, run):
        stops = [name for name in JOBS[run.job] if name in ("crm", "mail")]
        bad = ["fails"] * 3 + ["postponed", *stops] + ["fails for good"] * (not run.naps)
        if run.is_poison:
            return "fails for good"
        return "done" if self.is_calm or self.dice.random() < 0.7 else self.dice.choice(bad)

    def _value(self, run, ending):
        values = {"done": run.id, "fails": ValueError("no"), "fails for good": Permanent("no")}
        return values.get(ending) or Postpone("later", seconds=WAIT, limit={"crm": CRM, "mail": MAIL}.get(ending))

    # The steps.

    def dispatch(self):
        dice, name = self.dice, self.dice.choice([*JOBS, "index"])
        tenant, queue = dice.choice("abc"), dice.choice(["default", "default", "default", "other"])
        priority = 0 if "order_key" in OPTIONS.get(name, ()) else dice.choice([0, 0, 0, 1])
        delay = int(dice.random() < 0.1)
        how = self.jobs[name].using(queue=queue, delay=delay * WAIT, **{"priority": 1} if priority else {})
        for _ in range(dice.choice([1, 14] if name == "build" else [1, 2, 5])):
            account = dice.randrange(3)
            run_id = how.dispatch(tenant) if name == "index" else how.dispatch(tenant, account)
            odd = {"is_poison" if name == "index" else dice.choice(["is_poison", "naps"]): dice.random() < 0.2}
            self.model.add(Run(run_id, name, tenant, account, queue, priority, self.model.now + delay, **odd))

    def take(self, worker=None):
        (worker := worker or self.dice.choice(self.workers)).sweep()
        self._round(worker)

    def take_without_a_look(self):
        worker = self.dice.choice(self.workers)
        self.model.allow_for_a_stale_view()
        self._round(worker)
        with worker.pipeline.admitting.pool.in_use():
            worker.pipeline.admitter.admit(worker.pipeline._offer)

    def only_admit(self):
        self.dice.choice(self.workers).sweep()

    def execute(self, worker=None):
        worker = worker or self.dice.choice(self.workers)
        while worker.held:
            message, self.batch, self.endings = *worker.held.pop(self.dice.randrange(len(worker.held))), []
            worker.execute(message)
            self.model.at_work.remove(self.batch)
            if (run := self.batch[0]).naps:  # a step that is recorded gives a workflow its tries back
                run.failures = min(run.failures, self._ledger()[run.id][1])
            worker.ended += zip(self.batch, self.endings, strict=True)
            if not self.is_calm and self.dice.random() < 0.3:
                break

    def tick(self):
        self.model.now += 1
        with transaction() as db:
            for table, name in TIMES:
                ids = list(table.primary_key)
                moving = update(table).where(*(each == bindparam(f"its_{each.name}") for each in ids))
                rows = [
                    {f"its_{each.name}": value for each, value in zip(ids, row, strict=False)}
                    | {name: row[-1] - timedelta(seconds=TICK)}
                    for row in db.execute(select(*ids, table.c[name]).where(table.c[name].is_not(None)))
                ]
                if rows:
                    db.connection().execute(moving, rows)

    def kill(self):
        worker = self.workers.pop(self.dice.randrange(len(self.workers)))
        for _, batch in worker.held:
            self.model.at_work.remove(batch)
        self.lost += [*(run for _, batch in worker.held for run in batch), *(run for run, _ in worker.ended)]
        with transaction() as db:
            db.execute(update(leases).where(leases.c.id == worker.lease.id).values(expires_at=db_now(-3600)))
        self.workers.append(self._worker())

    def rescue(self):
        rescue()
        ledger = self._ledger()
        for run in (each for each in self.lost if each.state == "running"):
            assert ledger[run.id][1] - run.failures in (0, 1)
            run.failures, run.was_lost = ledger[run.id][1], True
            self.model.end(run, "failed") if run.failures >= TRIES else self.model.wait(run, 0)
        self.lost.clear()

    def cancel(self):
        if run := self._any(self.dice.choice(["waiting", "running"])):
            self._operate(control.cancel, run)
            self.model.end(run, "cancelled")

    def retry(self, run=None):
        if (run := run or self._any("failed", "cancelled")) and not self._is_held(run):
            self._operate(control.retry, run)
            self.model.retry(run)

    def forget(self, run=None):
        if run := run or self._any("failed", "cancelled"):
            try:
                self._operate(control.forget, run)
            except Refused:
                assert self._is_held(run)
            else:
                self.model.end(run, "forgotten")
                del self.model.runs[run.id]

    def pause_or_resume(self):
        name = min(self.model.paused, default=self.dice.choice(["crm", "mail"]))
        self.model.paused ^= {name}
        with transaction() as db:
            shared_limits.change(db, name, paused_at=db_now() if name in self.model.paused else None)

    def step(self, action, *arguments):
        action(*arguments)
        self.model.note_ripe_batches()
        assert self._ledger() == {run.id: (run.state, run.failures) for run in self.model.runs.values()}, action

    def wander(self):
        weights = {self.dispatch: 7, self.take: 16, self.execute: 16, self.take_without_a_look: 3, self.only_admit: 2}
        weights |= {self.tick: 2, self.kill: 1, self.rescue: 2, self.cancel: 3, self.retry: 2, self.forget: 1}
        weights |= {self.pause_or_resume: 1}
        for action in self.dice.choices(list(weights), list(weights.values()), k=STEPS):
            self.step(action)

    def finish(self):
        """With no more faults, all must end. Time passes only when nothing could start."""
        self.is_calm, model = True, self.model
        self.step(self.rescue)
        if model.paused:
            self.step(self.pause_or_resume)
        for _ in range(500):
            if not self._work() and not self._work():
                assert not model.must_start(), "starved"
                if run := self._any("failed"):
                    self.step(self.forget if run.is_poison or self.dice.random() < 0.5 else self.retry, run)
                elif self._any("waiting"):
                    self.step(self.tick)
                else:
                    return
        pytest.fail("It has not ended.")

    def _work(self):
        busy = False
        for worker in self.workers:
            self.step(self.take, worker)
            busy |= bool(worker.held)
        for worker in self.workers:
            self.execute(worker)
        return busy

    def _worker(self):
        worker = self.parts(THREADS)
        #: The messages that it has yet to execute, and the endings that it has yet to store.
        worker.held, worker.ended = [], []
        return worker

    def _round(self, worker):
        worker.round()
        for run, ending in worker.ended:
            if run.state == "running":
                self._store(run, ending)
        worker.ended.clear()
        self.model.note_ripe_batches()
        for message in worker.handed_over().values():
            self.model.start(batch := [self.model.runs[each.run_id] for each in message.args[0].claim.batch])
            worker.held.append((message, batch))
        assert len(worker.held) <= THREADS

    def _store(self, run, ending):
        model, run.was_lost = self.model, False
        if ending == "done":
            model.end(run, "done")
        elif ending.startswith("fails"):
            model.fail(run, for_good=ending != "fails")
        else:
            model.wait(run, ending != "split")
        if ending in ("crm", "mail"):
            model.postponed[ending, run.tenant if ending == "mail" else None] = model.now + 1

    def _is_held(self, run):
        """By a worker that has not told the ledger that it has stopped."""
        held = (each for it in self.workers for _, batch in it.held for each in batch)
        return run in (*held, *(each for it in self.workers for each, _ in it.ended), *self.lost)

    def _any(self, *states):
        return self.dice.choice([each for each in self.model.runs.values() if each.state in states] or [None])

    def _operate(self, action, run):
        with transaction() as db:
            action(db, run.id)

    def _ledger(self):
        with reading() as db:
            rows = db.execute(select(runs.c.id, runs.c.state, runs.c.failures))
            return {run_id: (STATES.get(state, state), failures) for run_id, state, failures in rows}


@pytest.mark.parametrize("seed", range(SEEDS or 1))
def test_every_policy_keeps_its_promise_and_all_runs_end(database, bookmarks_only, parts, seed):
    # No start is late, and no lease runs out, however slow the machine.
    configure(LEASE_SECONDS=600)
    broker.actors.clear()  # beside another file's async job, a worker would prefetch, which the model does not know
    world = World(parts, 2 * seed + (database == "postgres"))
    world.wander()
    world.finish()
    done = [each.id for each in world.model.runs.values() if each.state == "done"]
    assert [result_of(each) for each in done] == done != []
