"""`make soak`: runs under random faults. None may be lost, and each effect must be applied exactly once.

The seed fixes the runs and the order of the faults. When each fault strikes is up to the machine.
"""

import random
import signal
import sys
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress

import click
from sqlalchemy import func, select

from benchmarks import soak_jobs
from benchmarks.rig import Rig, rig
from shared.database import reading, transaction
from shared.queue.redis_queue import Message, redis_queues
from shared.queue.tables import LIVE, attempts, runs
from tests.support.jobs import create_effects, effects
from tests.support.ledger import all_runs, count_runs
from tests.support.site import Process, Site
from tests.support.waiting import wait_for

LEASE = 3
BATCH = 125
WORKERS = 3

_DYING_CALLER = """
import os
from benchmarks.soak_jobs import plain
from shared.database import after_commit, transaction
with transaction() as db:
    after_commit(db, lambda: os.kill(os.getpid(), 9))
    print(plain.dispatch(0, ""), flush=True)
"""


class Soak:
    def __init__(self, servers: Rig, site: Site, seed: int) -> None:
        self.servers, self.site, self.dice = servers, site, random.Random(seed)
        self.accepted: list[int] = []
        self.workers = [self._start(number) for number in range(WORKERS)]
        self.faults: list[Callable[[], object]] = [
            *(self.kill_worker, self.freeze_worker, self.stop_worker, self.job_kills_worker, self.job_blocks),
            *(self.flush_redis, self.restart_redis, self.restore_old_redis, self.freeze_redis, self.double_messages),
            *(self.restart_postgres, self.crash_postgres, self.caller_rolls_back, self.caller_dies),
        ]

    def dispatch(self, count: int) -> None:
        with transaction():
            for _ in range(count):
                chosen = self.dice.choices([soak_jobs.plain, soak_jobs.limited, soak_jobs.newer], [8, 1, 1])[0]
                assert chosen is not None
                how = chosen.using(queue=self.dice.choice([None, "undeclared"]), delay=self.dice.choice([0, 0, 0, 2]))
                self.accepted.append(
                    how.dispatch(self.dice.choice([0, 0.05, 0.3]), self.dice.choice([""] * 9 + ["raise"]))
                )

    def supervise(self) -> None:
        for number, worker in enumerate(self.workers):
            if worker.poll() is not None:
                self.workers[number] = self._start(number)

    def kill_worker(self) -> None:
        self.dice.choice(self.workers).signal_group(signal.SIGKILL)

    def freeze_worker(self) -> None:
        worker = self.dice.choice(self.workers)
        worker.signal_group(signal.SIGSTOP)
        time.sleep(LEASE * 1.5)
        worker.signal_group(signal.SIGCONT)

    def stop_worker(self) -> None:
        self.dice.choice(self.workers).signal_group(signal.SIGTERM)

    def job_kills_worker(self) -> None:
        self.accepted.append(soak_jobs.plain.dispatch(0, "kill"))

    def job_blocks(self) -> None:
        self.accepted.append(soak_jobs.plain.dispatch(0, "block"))

    def flush_redis(self) -> None:
        self.servers.redis.client.flushall()

    def restart_redis(self) -> None:
        (self.servers.redis.folder / "dump.rdb").unlink(missing_ok=True)
        self._bounce_redis()

    def restore_old_redis(self) -> None:
        self.servers.redis.client.save()
        time.sleep(1)
        self._bounce_redis()

    def freeze_redis(self) -> None:
        self.servers.redis.freeze()
        time.sleep(2)
        self.servers.redis.thaw()

    def double_messages(self) -> None:
        with reading() as db:
            recent = select(runs.c.id, runs.c.queue, runs.c.run_at).order_by(runs.c.id.desc()).limit(1000)
            redis_queues().publish(map(Message._make, db.execute(recent)), ring=["default", "undeclared"])

    def restart_postgres(self, mode: str = "fast") -> None:
        self.servers.postgres.stop(mode)
        time.sleep(self.dice.choice([0, LEASE * 1.5]))
        self.servers.postgres.start()

    def crash_postgres(self) -> None:
        self.restart_postgres("immediate")

    def caller_rolls_back(self) -> None:
        with suppress(ZeroDivisionError), transaction():
            soak_jobs.plain.dispatch(0, "")
            raise ZeroDivisionError

    def caller_dies(self) -> None:
        self.accepted.append(int(self.site.run(sys.executable, "-c", _DYING_CALLER).stdout))

    def _bounce_redis(self) -> None:
        self.servers.redis.stop()
        time.sleep(0.5)
        self.servers.redis.start()

    def _start(self, number: int) -> Process:
        """The first worker is from before a deploy, and lacks one of the jobs."""
        old = "1" if number == 0 else None
        return self.site.worker("--worker-shutdown-timeout", 100, threads=8, wait=False, SOAK_OLD_WORKER=old)


@click.command()
@click.option("--runs", "total", default=10_000, show_default=True)
@click.option("--seed", default=1, show_default=True)
def main(total: int, seed: int) -> None:
    began = time.monotonic()
    with rig() as servers, servers.site(TASKFLOW_MODULES="benchmarks.soak_jobs", LEASE_SECONDS=LEASE) as site:
        create_effects()
        soak = Soak(servers, site, seed)
        struck: Counter[str] = Counter()
        deck: list[Callable[[], object]] = []
        while len(soak.accepted) < total:
            soak.dispatch(min(BATCH, total - len(soak.accepted)))
            time.sleep(0.5)
            deck = deck or soak.dice.sample(soak.faults, len(soak.faults))
            fault = deck.pop()
            fault()
            struck[fault.__name__] += 1
            soak.supervise()
        with suppress(AssertionError):  # what is left counts as lost below
            wait_for(lambda: soak.supervise() or count_runs(LIVE) == 0, seconds=300)
        ledger, applied = {each.id: each for each in all_runs()}, effects()
        with reading() as db:
            endings = dict(db.execute(select(attempts.c.ending, func.count()).group_by(attempts.c.ending)).all())

    times = Counter(run_id for run_id, _ in applied)
    wrong = {
        "not done": [each for each in soak.accepted if each not in ledger or ledger[each].state != "done"],
        "never accepted": sorted(ledger.keys() - set(soak.accepted)),
        "effect not applied once": [each for each in soak.accepted if times[each] != 1],
        "effect of another attempt": [each for each, attempt in applied if ledger[each].attempt != attempt],
    }
    print(f"Seed {seed}: {len(soak.accepted):,} runs and {struck.total()} faults in {time.monotonic() - began:.0f} s.")
    print(f"Faults: {dict(sorted(struck.items()))}\nAttempts that did not succeed: {endings}")
    for name, ids in wrong.items():
        print(f"{name}: {len(ids)}", *ids[:10])
    raise SystemExit(any(wrong.values()))


if __name__ == "__main__":
    main()
