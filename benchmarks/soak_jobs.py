"""The jobs of the soak. Each commits one row of `effects` together with its finish."""

import os
import signal
import socket
import time

from sqlalchemy import text

from shared.queue import current_run, job

# Tries to spare: the soak asks whether runs get lost, and a run may meet many faults.
PERSISTENT = {"tries": 25, "backoff": 0.5}


def effect(seconds: float, trouble: str) -> None:
    run = current_run()
    time.sleep(seconds)
    if run.attempt == 1 and trouble == "raise":
        raise ConnectionError("the first attempt fails")
    if run.attempt == 1 and trouble == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    if run.attempt == 1 and trouble == "block":
        ours, _theirs = socket.socketpair()
        ours.recv(1)
    with run.completing() as db:
        db.execute(text("INSERT INTO effects VALUES (:id, :attempt)"), {"id": run.id, "attempt": run.attempt})


plain = job("soak:plain", timeout=2, **PERSISTENT)(effect)
limited = job("soak:limited", timeout=2, concurrency=3, **PERSISTENT)(effect)
newer = None if os.environ.get("SOAK_OLD_WORKER") else job("soak:newer", timeout=2, **PERSISTENT)(effect)
