"""`make soak`: runs under random faults. None may be lost or stall, and each effect must be applied exactly once.

The seed fixes the runs and the order of the faults. When each fault strikes is up to the machine.
"""

import os
import random
import signal
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

import click
import psutil
from sqlalchemy import func, select

from benchmarks import soak_jobs
from benchmarks.rig import Rig, rig
from benchmarks.soak_policies import Policies
from taskflow import result_of, send_signal
from taskflow.database import engine, reading, transaction
from taskflow.ledger.messages.redis_queues import Message, redis_queues
from taskflow.ledger.order import IS_NEXT
from taskflow.ledger.tables import LIVE, RUNNING, SUSPENDED, attempts, runs, state_is
from taskflow.ledger.waking import OTHERS_HAVE_ENDED
from tests.support import generated_flows
from tests.support.jobs import create_effects, effects, notes
from tests.support.ledger import all_runs, change, count_runs
from tests.support.oracle import oracle, send_signals
from tests.support.proxy import Proxy
from tests.support.servers import Postgres
from tests.support.site import Process, Site

LEASE = 3
BATCH = 125
FLOWS = 6
WORKERS = 3
#: The longest that a due run may go without starting or ending, which several faults in a row stay within.
STALL_SECONDS = 60
WEIGHTS = {soak_jobs.plain: 11, soak_jobs.awaiting: 4, soak_jobs.limited: 2, soak_jobs.newer: 2, soak_jobs.isolated: 1}
HOOK = {"tries": 25, "backoff": [0.5], "timeout": 2}

_DYING_CALLER = """
import os
from benchmarks.soak_jobs import plain
from taskflow.database import after_commit, transaction
with transaction() as db:
    after_commit(db, lambda: os.kill(os.getpid(), 9))
    print(plain.dispatch(0, ""), flush=True)
"""


class Address:
    """Where the workers reach the database: through a proxy, as a role whose connections jobs can use up."""

    def __init__(self, primary: Postgres, database: str) -> None:
        primary.sql("CREATE ROLE worker LOGIN CONNECTION LIMIT 150 IN ROLE pg_read_all_data, pg_write_all_data")
        self._primary, self._standby = primary, Postgres(standby_of=primary)
        self.proxy = Proxy(primary.port)
        self.url = self.proxy.url(primary.url(database)).replace("postgres@", "worker@")

    @contextmanager
    def leading_to_the_standby(self) -> Iterator[None]:
        self.proxy.target = self._standby.port
        self.proxy.cut()
        yield
        self.proxy.target = self._primary.port

    def close(self) -> None:
        self.proxy.close()
        self._standby.close()


class Soak:
    def __init__(self, servers: Rig, site: Site, seed: int) -> None:
        self.servers, self.site, self.dice = servers, site, random.Random(seed)
        self.accepted: list[int] = []
        self.flows: list[int] = []
        #: The seed of each generated workflow, by its run.
        self.generated: dict[int, int] = {}
        self._signalled = 0
        self.policies = Policies(self.dice)
        self.frozen: list[Process] = []
        self.address = Address(servers.postgres, servers.database)
        self.workers = [self._start(number) for number in range(WORKERS)]
        self.faults: list[Callable[[], object]] = [
            *(self.kill_worker, self.freeze_worker, self.stop_worker, self.job_kills_worker, self.job_blocks),
            *(self.flush_redis, self.restart_redis, self.restore_old_redis, self.freeze_redis, self.double_messages),
            *(self.restart_postgres, self.crash_postgres, self.caller_rolls_back, self.caller_dies),
            *(self.freeze_worker_for_good, self.freeze_its_process_for_good, self.silence_connections, self.lock_rows),
            *(self.job_exits, self.job_holds_the_gil, self.job_times_out_in_a_log, self.job_takes_all_connections),
            *(self.lead_to_a_standby, self.redis_refuses_writes, self.hook_has_an_unknown_key),
            *(
                self.isolated_jobs_misbehave,
                self.async_jobs_misbehave,
                self.job_runs_out_of_memory,
                self.kill_fork_server,
            ),
        ]

    def dispatch(self, count: int) -> None:
        self.accepted += (with_policies := self.policies.dispatch(count // 3))
        with transaction():
            for _ in range(count - len(with_policies)):
                [chosen] = self.dice.choices(list(WEIGHTS), list(WEIGHTS.values()))
                assert chosen is not None
                how = chosen.using(queue=self.dice.choice([None, "undeclared"]), delay=self.dice.choice([0, 0, 0, 2]))
                self.accepted.append(
                    how.dispatch(self.dice.choice([0, 0.05, 0.3]), self.dice.choice([""] * 9 + ["raise"]))
                )

    def start_flows(self, count: int) -> None:
        """Each gets its signal a round later, which is early for some."""
        for run_id in self.flows[self._signalled :]:
            send_signal(run_id, "go")
        self._signalled = len(self.flows)
        for seed in (self.dice.randrange(10**6) for _ in range(count // 2)):
            self.generated[generated_flows.flow.using(timeout=10).dispatch(seed, f"{seed}:")] = seed
        for _ in range(count):
            self.flows.append(soak_jobs.flow.dispatch(self.dice.choice([0, 0.3]), self.dice.choice(["", "", "raise"])))

    def supervise(self) -> None:
        for each in all_runs(job=generated_flows.flow.name):
            if not each.finished_at:
                send_signals(each.id)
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

    def freeze_worker_for_good(self) -> None:
        number = self.dice.randrange(WORKERS)
        self.workers[number].signal_group(signal.SIGSTOP)
        self.frozen.append(self.workers[number])
        self.workers[number] = self._start(number)

    def freeze_its_process_for_good(self) -> None:
        for lease in self.site.leases_of(self.dice.choice(self.workers)):
            with suppress(ProcessLookupError):
                os.kill(int(lease.split(":")[1]), signal.SIGSTOP)

    def silence_connections(self) -> None:
        self.address.proxy.silence()

    def lead_to_a_standby(self) -> None:
        with self.address.leading_to_the_standby():
            time.sleep(LEASE)

    def lock_rows(self) -> None:
        with engine().connect() as holder:
            holder.execute(select(runs.c.id).where(LIVE).order_by(runs.c.id).limit(5).with_for_update(skip_locked=True))
            time.sleep(LEASE)

    def isolated_jobs_misbehave(self) -> None:
        self.accepted += [soak_jobs.isolated.dispatch(0, each) for each in ("segfault", "gil", "block", "eat")]

    def async_jobs_misbehave(self) -> None:
        self.accepted += [soak_jobs.awaiting.dispatch(0, each) for each in ("wait", "wait", "kill")]

    def job_runs_out_of_memory(self) -> None:
        self.accepted.append(soak_jobs.plain.dispatch(0, "no memory"))

    def kill_fork_server(self) -> None:
        for lease in self.site.leases_of(self.dice.choice(self.workers)):
            with suppress(psutil.Error, ValueError):
                min(psutil.Process(int(lease.split(":")[1])).children(), key=psutil.Process.create_time).kill()

    def job_exits(self) -> None:
        self.accepted.append(soak_jobs.plain.dispatch(0, "exit"))

    def job_holds_the_gil(self) -> None:
        self.accepted.append(soak_jobs.plain.dispatch(0, "gil"))

    def job_times_out_in_a_log(self) -> None:
        self.accepted += soak_jobs.plain.using().dispatch_many([{"seconds": 0, "trouble": "log"}] * 2)

    def job_takes_all_connections(self) -> None:
        self.accepted.append(soak_jobs.plain.dispatch(0, "connect"))

    def hook_has_an_unknown_key(self) -> None:
        with transaction():
            self.accepted.append(soak_jobs.plain.dispatch(0, ""))
            change(self.accepted[-1], hooks=[{"on": ["done"], "job": "soak:hook", "colour": "blue", **HOOK}])

    def redis_refuses_writes(self) -> None:
        self.servers.redis.client.config_set("maxmemory", 1)
        time.sleep(2)
        self.servers.redis.client.config_set("maxmemory", 0)

    def stop_worker(self) -> None:
        self.dice.choice(self.workers).signal_group(signal.SIGTERM)

    def job_kills_worker(self) -> None:
        self.accepted.append(soak_jobs.plain.dispatch(0, "kill"))
        self.accepted += self.policies.dispatch_trouble("kill")

    def job_blocks(self) -> None:
        self.accepted.append(soak_jobs.plain.dispatch(0, "block"))
        self.accepted += self.policies.dispatch_trouble("block")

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
            recent = (
                select(runs.c.id, runs.c.queue, runs.c.run_at, runs.c.priority).order_by(runs.c.id.desc()).limit(1000)
            )
            redis_queues().publish(map(Message._make, db.execute(recent)), notify=["default", "undeclared"])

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
        variables = {"SOAK_OLD_WORKER": old, "DATABASE_URL": self.address.url, "WORKER_ASYNC_RUNS": 10 * number + 8}
        return self.site.worker("--worker-shutdown-timeout", 100, threads=8, wait=False, **variables)


class Progress:
    """Finds the runs that sit still: one that is running, or the first in line of its job and queue."""

    def __init__(self) -> None:
        self.stalled: set[int] = set()
        self.longest = 0.0
        self._since: dict[tuple[object, ...], float] = {}

    def look(self) -> None:
        place = func.row_number().over(partition_by=(runs.c.job, runs.c.queue, runs.c.state), order_by=runs.c.run_at)
        its_own_wait = LIVE & IS_NEXT & (~state_is(SUSPENDED) | runs.c.gathering.is_(None) | OTHERS_HAVE_ENDED)
        live = select(runs.c.id, runs.c.attempt, runs.c.state, place.label("place")).where(its_own_wait).subquery()
        watched = select(live.c.id, live.c.attempt, live.c.state).where((live.c.place == 1) | (live.c.state == RUNNING))
        with reading() as db:
            rows, now = db.execute(watched).all(), time.monotonic()
        self._since = {tuple(row): self._since.get(tuple(row), now) for row in rows}
        self.longest = max([self.longest, *(now - since for since in self._since.values())])
        self.stalled |= {row.id for row in rows if now - self._since[tuple(row)] > STALL_SECONDS}


def strike_at_every_point(seeds: range) -> list[str]:
    """In this process. Returns how the workflows of these seeds differed from their plain functions."""
    differences: list[str] = []
    with rig() as servers, servers.site(QUEUE_CONNECTION="database"):
        create_effects()
        with oracle() as judge:
            for seed in seeds:
                differences += (found := judge.differences(seed))
                print(f"The workflow of seed {seed}: {len(found)} differences.", flush=True)
    print(f"{len(seeds)} generated workflows, in {judge.runs:,} runs with a new pass, a kill or a cut at every point.")
    return differences


@click.command()
@click.option("--runs", "total", default=10_000, show_default=True)
@click.option("--seed", default=1, show_default=True)
@click.option("--programs", default=4, show_default=True, help="Generated workflows to strike, a minute or two each.")
def main(total: int, seed: int, programs: int) -> None:
    differences = strike_at_every_point(range(100 * seed, 100 * seed + programs))
    began = time.monotonic()
    with ExitStack() as stack:
        servers = stack.enter_context(rig())
        site = stack.enter_context(
            servers.site(TASKFLOW_MODULES="benchmarks.soak_jobs,tests.support.generated_flows", LEASE_SECONDS=LEASE)
        )
        create_effects()
        soak, progress = Soak(servers, site, seed), Progress()
        stack.callback(soak.address.close)
        struck: Counter[str] = Counter()
        deck: list[Callable[[], object]] = []
        while len(soak.accepted) < total or len(struck) < len(soak.faults):
            soak.dispatch(min(BATCH, total // len(soak.faults)))
            soak.start_flows(FLOWS)
            time.sleep(0.5)
            deck = deck or soak.dice.sample(soak.faults, len(soak.faults))
            fault = deck.pop()
            fault()
            struck[fault.__name__] += 1
            soak.supervise()
            progress.look()
        soak.start_flows(0)
        while count_runs(LIVE) and not progress.stalled:
            time.sleep(0.25)
            soak.supervise()
            progress.look()
        for worker in soak.workers if progress.stalled else ():
            print(*[line for line in worker.log.splitlines() if " INFO " not in line][-15:], "", sep="\n")
        for worker in soak.workers:  # after a stall they are still at work, and the readings below would disagree
            worker.signal_group(signal.SIGKILL)
            worker.wait()
        ledger, applied = {each.id: each for each in all_runs()}, effects()
        broken = soak.policies.broken_promises(ledger)
        with reading() as db:
            endings = dict(db.execute(select(attempts.c.ending, func.count()).group_by(attempts.c.ending)).all())
        recorded = {each: result_of(each) for each in soak.flows if ledger[each].state == "done"}
        generated = {each: result_of(each) for each in soak.generated if ledger[each].state == "done"}
        called = [tuple(map(int, line.split())) for line in notes("steps")]

    times = Counter(run_id for run_id, _ in applied)
    plain = {each: generated_flows.expected_of(seed) for each, seed in soak.generated.items()}
    everything, ledger = ledger, {id: each for id, each in ledger.items() if not each.job.startswith("generated:")}
    applied = [each for each in applied if each[0] not in plain]
    parts = {each.id: each.parent_id for each in ledger.values() if each.step_id}
    sizes, expected = Counter(parts.values()), [*soak.accepted, *soak.flows, *parts]
    wrong = {
        "not done": [each for each in expected if each not in ledger or ledger[each].state != "done"],
        "stalled": sorted(progress.stalled),
        "never accepted": sorted({each.id for each in ledger.values() if not each.hook_of} - set(expected)),
        "effect not applied once": [each for each in expected if times[each] != 1 and each not in soak.policies.ids],
        "effect of another attempt": [id for id, at in applied if ledger[id].attempt != at and id not in soak.flows],
        "parts doubled or missing": [each for each in soak.flows if sizes[each] != 3],
        "not what the plain function gives": [id for id in plain if (generated.get(id), times[id]) != plain[id][::2]],
        "differences at a point": differences,
        "recorded step called again": [id for id, at in called if at > recorded.get(id, at)],
        **broken,
    }
    work = f"{len(expected):,} runs, {len(soak.flows):,} of them workflows, {len(plain):,} generated workflows,"
    print(f"Seed {seed}: {work} and {struck.total()} faults in {time.monotonic() - began:.0f} s.")
    print(f"Faults: {dict(sorted(struck.items()))}\nAttempts that did not succeed: {endings}")
    print(f"The longest that a run sat still: {progress.longest:.0f} s. Never thawed: {len(soak.frozen)} workers.")
    for name, ids in wrong.items():
        print(f"{name}: {len(ids)}", *ids[:10])
    for each in (everything[run_id] for run_id in wrong["stalled"][:10]):
        print(f"Run {each.id} of {each.job} is {each.state}, in attempt {each.attempt}. {each.reason or each.worker}")
    raise SystemExit(any(wrong.values()))


if __name__ == "__main__":
    main()
