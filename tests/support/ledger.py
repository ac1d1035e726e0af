"""Looking at runs, and moving them one step at a time."""

from sqlalchemy import func, select, update

from taskflow import history
from taskflow.admission.gates import Gates, sharing_limits_with
from taskflow.database import reading, transaction
from taskflow.database.pools import Pool
from taskflow.database.schema import db_now
from taskflow.history import RunFilter
from taskflow.hosting.current import per_host
from taskflow.ledger import claiming
from taskflow.ledger.claims import Ending, Outcome
from taskflow.ledger.outcomes import end_attempt
from taskflow.ledger.tables import leases, runs
from taskflow.worker.inline import attempt_in_caller, monitored, run_in_caller
from tests.support.waiting import wait_for

_admitters_pool = per_host(lambda: Pool(10, plan_once=True))
ENDED = ("done", "failed", "skipped", "cancelled")


def run(run_id):
    with reading() as db:
        return history.get_run(db, run_id)


def all_runs(**only):
    """Oldest first."""
    with reading() as db:
        return history.list_runs(db, RunFilter(**only), limit=1_000_000)[::-1]


def count_runs(*conditions):
    with reading() as db:
        return db.scalar(select(func.count()).select_from(runs).where(*conditions))


def attempts(run_id):
    with reading() as db:
        return history.attempts_of(db, history.get_run(db, run_id))


def output(run_id):
    with reading() as db:
        return history.output_of(db, run_id)


def reaches(run_id, *states, seconds=60):
    wanted = states or ENDED
    return wait_for(lambda: (now := run(run_id)).state in wanted and now, seconds=seconds, what=f"{run_id} in {wanted}")


def admit(job, *, demand=0, weights=None):
    """As a worker does that has just started. Returns the ids, in the order of the queue."""
    gates, messages = Gates(sharing_limits_with(job), weights), []
    with _admitters_pool().in_use():
        with reading() as db:
            gates.look(db)
        while gates.may_admit():
            with transaction() as db:
                messages += gates.admit(db, demand) or ()
    return [each.run_id for each in sorted(messages, key=lambda each: (-each.priority, each.run_at, each.run_id))]


def claim(run_id, worker="a worker"):
    with transaction() as db:
        return claiming.claim(db, run_id, worker)


def end(claimed, ending=Ending.DONE, reason=None, **fields):
    with transaction() as db:
        return end_attempt(db, claimed, Outcome(ending, reason, **fields))


def change(run_id, **columns):
    with transaction() as db:
        db.execute(update(runs).where(runs.c.id == run_id).values(columns))


def dispatch_with(job, arguments=None, **columns):
    """With other values than the job's own, such as a shorter timeout."""
    with transaction():
        run_id = job.dispatch(**arguments or {})
        change(run_id, **columns)
    return run_id


def expire_leases():
    with transaction() as db:
        db.execute(update(leases).values(expires_at=db_now(-3600)))


def one_attempt(run_id):
    with monitored(may_kill=False) as monitor:
        attempt_in_caller(run_id, monitor)


def work_off():
    """Execute here everything that is queued, and whatever that queues."""
    seen = set()
    while waiting := [each.id for each in all_runs(state="queued") if each.id not in seen]:
        seen.update(waiting)
        for run_id in waiting:
            run_in_caller(run_id)
