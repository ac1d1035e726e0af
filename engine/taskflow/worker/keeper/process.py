"""The keeper's process. It reads lines of JSON, each of which has some of these:

orders      whom to keep, for how long a lease, and with which statements; see `orders.py`
login       how to reach the database; see `logins.py`
overdue_at  the first timeout among the attempts, by `time.monotonic`, or null; this is also the sign of life
unstarted   the ids and tokens of runs that it has prefetched and will not start
verdict     why the process is gone, or about to be, from whoever started it
"""

import json
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import psutil

from taskflow.base.deadlines import awake_seconds
from taskflow.base.descriptors import readable
from taskflow.worker.keeper.connection import Connection
from taskflow.worker.keeper.descendants import descendants, kill_all
from taskflow.worker.keeper.verdict import GONE, Signs, Verdict, judge, of_exit

TICK_SECONDS = 0.25
LIST_SECONDS = 0.9
MIN_DEADLINE_SECONDS = 2
LOGIN_SECONDS = 0.5


class Inbox:
    def __init__(self, requests: int) -> None:
        self.orders: dict[str, Any] = {}
        self.overdue_at: float | None = None
        self.verdict: Verdict | None = None
        self.unstarted: list[list[int]] = []
        self.heard_at = awake_seconds()
        self.closed = False
        self._unfinished = b""
        self._requests = requests
        self._login: dict[str, Any] = {}
        self._has_new_login = threading.Event()

    def login(self) -> dict[str, Any]:
        """For another thread. A new one, or the last if the process is gone, slow or cannot get its GIL."""
        self._has_new_login.clear()
        with suppress(BlockingIOError, BrokenPipeError):
            os.write(self._requests, b"?")
        self._has_new_login.wait(0 if self.verdict else LOGIN_SECONDS)
        return self._login

    def read(self) -> None:
        """Wait for a tick at most."""
        if not readable([] if self.closed else [0], TICK_SECONDS):
            return
        data = os.read(0, 65536)
        self.closed = not data
        *lines, self._unfinished = (self._unfinished + data).split(b"\n")
        for line in lines:
            with suppress(ValueError):  # an earlier keeper may have read the start of it
                self._note(json.loads(line))

    def _note(self, news: dict[str, Any]) -> None:
        self.orders = news.get("orders", self.orders)
        self.unstarted += news.get("unstarted", ())
        if "login" in news:
            self._login = news["login"]
            self._has_new_login.set()
        if "overdue_at" in news:
            self.overdue_at, self.heard_at = news["overdue_at"], awake_seconds()
        if "verdict" in news:
            self.verdict = self.verdict or Verdict(*news["verdict"])


class Renewer(threading.Thread):
    """A thread, so that no wait for the database delays a verdict."""

    def __init__(self, orders: dict[str, Any], login: Callable[[], dict[str, Any]]) -> None:
        super().__init__(daemon=True)
        self.ignores_a_cancel = False
        self._orders, self._login = orders, login
        self._verdict: Verdict | None = None
        self._unstarted: list[list[int]] = []
        self._woken = threading.Event()

    def run(self) -> None:
        every = self._orders["seconds"] / 5
        connection = Connection(self._login, deadline=max(every, MIN_DEADLINE_SECONDS))
        announced = False
        while True:
            self._woken.clear()
            unstarted, self._unstarted = self._unstarted, []
            try:
                if self._verdict:
                    sql, parameters = self._orders["end"]
                    connection.execute(sql, parameters | {f"given_{k}": v for k, v in self._verdict._asdict().items()})
                    return
                self.ignores_a_cancel = any(row[0] for row in connection.execute(*self._orders["renew"]))
                if unstarted:
                    release_unstarted(connection, self._orders, unstarted)
            except Exception:
                time.sleep(TICK_SECONDS)  # the process meets the same failure, and logs it
                continue
            announced = announced or bool(os.write(1, b"connected"))
            self._woken.wait(every)

    def release(self, claims: list[list[int]]) -> None:
        self._unstarted = [*self._unstarted, *claims]
        self._woken.set()

    def end_lease(self, verdict: Verdict) -> None:
        """It tries for as long as the lease would take to run out by itself."""
        self._verdict = verdict
        self._woken.set()
        self.join(self._orders["seconds"])


def release_unstarted(connection: Connection, orders: dict[str, Any], claims: list[list[int]]) -> None:
    """All in one statement, so that a distant database delays neither the last of them nor the next renewal."""
    (sql, parameters), (opening, closing) = orders["release"], orders["brackets"]
    lists = {"ids": [run_id for run_id, _ in claims], "fences": [f"{run_id}/{token}" for run_id, token in claims]}
    connection.execute(sql, parameters | {name: opening + json.dumps(it)[1:-1] + closing for name, it in lists.items()})


def watch(inbox: Inbox, renewer: Renewer, children: list[psutil.Process]) -> Verdict:
    """Returns once the process is gone, or has been given up. Meanwhile it keeps `children` up to date."""
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(inbox.orders["pid"])
        ran_at = looked_at = listed_at = awake_seconds()
        while not inbox.verdict:
            inbox.read()
            if inbox.unstarted:
                renewer.release(inbox.unstarted)
                inbox.unstarted = []
            if (now := awake_seconds()) == looked_at:
                continue
            looked_at, status = now, process.status()
            if status == psutil.STATUS_ZOMBIE:
                break
            if status not in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
                ran_at = now
            if now - listed_at >= LIST_SECONDS:  # once it is gone, nothing shows whose they were
                listed_at, children[:] = now, descendants(process) if inbox.overdue_at else []
            overdue = None if inbox.overdue_at is None else time.monotonic() - inbox.overdue_at
            signs = Signs(now - inbox.heard_at, now - ran_at, overdue, renewer.ignores_a_cancel)
            if verdict := judge(signs, inbox.orders["seconds"]):
                if inbox.orders["may_kill"]:
                    children[:] = descendants(process)
                    with suppress(OSError):  # or whoever started it would take the signal for the kernel's
                        os.write(1, f"\n{json.dumps(verdict)}\n".encode())
                    process.kill()
                return verdict
    give_up = time.monotonic() + 2 * TICK_SECONDS
    while not (inbox.verdict or inbox.closed) and time.monotonic() < give_up:
        inbox.read()  # whoever started the process is about to say how it ended
    return inbox.verdict or GONE


def main(requests: int) -> None:
    """It asks for a login on that descriptor."""
    inbox = Inbox(requests)
    while not inbox.orders:
        if inbox.closed or inbox.verdict:
            return
        inbox.read()
    renewer = Renewer(inbox.orders, inbox.login)
    renewer.start()
    children: list[psutil.Process] = []
    verdict = watch(inbox, renewer, children)
    if inbox.orders["may_kill"] and verdict != of_exit(0):
        kill_all(children)
    renewer.end_lease(verdict)
