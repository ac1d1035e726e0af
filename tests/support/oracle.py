"""Runs a generated workflow with a fault at each point in turn, and compares it with the plain function.

A point is a statement that a pass sends, or the moment after one of its commits. It needs PostgreSQL.
"""

import threading
from contextlib import contextmanager
from itertools import count

from sqlalchemy import Engine, event, select

from taskflow import result_of, send_signal
from taskflow.base.errors import Interrupted
from taskflow.database import engine, reading
from taskflow.jobs.attempt import running_attempt
from taskflow.ledger.claims import Ending, Outcome
from taskflow.ledger.signals import open_waits
from taskflow.ledger.tables import HOLDS, QUEUED, runs, state_is
from taskflow.ledger.waking import WAIT_IS_OVER, wake
from taskflow.worker.inline import attempt_in_caller, monitored
from tests.support import generated_flows as flows
from tests.support.jobs import effects
from tests.support.ledger import run
from tests.support.waiting import wait_for

NEW_PASS, KILL, CUT = "a new pass", "a kill", "a cut"
_prefixes = count()


class Fault:
    def __init__(self, kind=None, point=None):
        self.kind, self.point, self.passed, self.killed = kind, point, count(), None
        self.has_struck = False

    def at_a_point(self, connection):
        attempt = running_attempt()
        if not attempt or attempt.claim.job != flows.flow.name:
            return False
        if attempt is self.killed:  # a dead process sends nothing more
            raise Interrupted
        if next(self.passed) != self.point:
            return False
        self.has_struck = True
        if self.kind == CUT:
            connection.close()
            return True
        self.killed = attempt
        attempt.outcome = Outcome(Ending.LOST, "It was killed.")
        raise Interrupted


class Oracle:
    def __init__(self, monitor):
        self.monitor, self.fault, self.runs = monitor, Fault(), 0

    def differences(self, seed, faults=(NEW_PASS, KILL, CUT)):
        found = [self._compare(seed, Fault(NEW_PASS))] if NEW_PASS in faults else []
        for kind in {KILL, CUT} & {*faults}:
            for point in count():
                found.append(self._compare(seed, fault := Fault(kind, point)))
                if not fault.has_struck:
                    break
        return [f"{each}\n{flows.source_of(seed)}" for each in found if each]

    def _compare(self, seed, fault):
        (result, calls, writes), prefix = flows.expected_of(seed), f"{next(_prefixes)}:"
        self.fault, self.runs = fault, self.runs + 1
        ended = self._finish(run_id := flows.flow.dispatch(seed, prefix), fault)
        where = f"Seed {seed}, with {fault.kind} at point {fault.point}:"
        if ended.state != "done":
            return f"{where} it is {ended.state}. {ended.reason}"
        if (got := result_of(run_id, timeout=0)) != result:
            return f"{where} it gave {got}, not {result}."
        called, written = flows.calls_of(prefix), [each for each, _ in effects()].count(run_id)
        # A kill may repeat the calls that were under way, and nothing else may.
        repeats = (called - calls).total()
        if calls - called or repeats > (fault.kind == KILL) * 2 or written != writes:
            return f"{where} it made the calls {called} and {written} writes, not {calls} and {writes}."
        if fault.kind == CUT and self._failed_attempts:
            return f"{where} it paid a try."
        return None

    def _finish(self, run_id, fault):
        self._failed_attempts = 0

        def work():
            wake(WAIT_IS_OVER)
            with reading() as db:
                due = db.scalars(select(runs.c.id).where(state_is(QUEUED)).order_by(runs.c.id)).all()
            for each in due:
                attempt = self._attempt(run_id, each, fault.kind == NEW_PASS)
                self._failed_attempts += each == run_id and attempt.outcome.ending is Ending.FAILED
            if not due:
                send_signals(run_id)
            return due

        def has_ended():
            while work() or work():
                pass
            now = run(run_id)
            return now if now.finished_at or now.cause in HOLDS else None

        return wait_for(has_ended, seconds=30, what=f"run {run_id} ends")

    def _attempt(self, flow_id, run_id, one_step_a_pass):
        """A wait beside a step that never ends keeps its pass going, so its signal comes from another thread."""
        over = threading.Event()

        def send():
            while not over.wait(0.1):
                send_signals(flow_id)

        sender = threading.Thread(target=send)
        sender.start()
        try:
            return attempt_in_caller(run_id, self.monitor, one_step_a_pass=one_step_a_pass)
        finally:
            over.set()
            sender.join()


def send_signals(run_id):
    with reading() as db:
        names = open_waits(db, run_id)
    for name in filter(flows.signal_for, names):
        send_signal(run_id, name, flows.signal_for(name))


@contextmanager
def oracle():
    dialect, commit = engine().dialect, engine().dialect.do_commit

    def before(connection, *_):
        made.fault.at_a_point(connection.connection.dbapi_connection)

    def commit_and_lose_the_answer(connection):
        commit(connection)
        if made.fault.at_a_point(connection.dbapi_connection):
            commit(connection)

    with monitored(may_kill=False) as monitor:
        made = Oracle(monitor)
        event.listen(Engine, "before_cursor_execute", before)
        dialect.do_commit = commit_and_lose_the_answer
        try:
            yield made
        finally:
            del dialect.do_commit
            event.remove(Engine, "before_cursor_execute", before)
