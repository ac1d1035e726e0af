"""What order, fair turns, batches and a long rate cost, beside plain runs."""

import statistics
import time
from collections.abc import Iterator
from functools import partial
from itertools import pairwise

from benchmarks import jobs
from benchmarks.crowding import copy_the_run
from benchmarks.rig import Rig, timed
from benchmarks.rows import Median, Row, compare_rates, compare_times
from benchmarks.tally import Tally, check_done
from taskflow import Job
from taskflow.admission.gates import Gates
from taskflow.admission.starting import note_starts
from taskflow.database import reading, transaction
from taskflow.database.pools import Pool
from tests.support.ledger import claim, end

RUNS, KEYS, BACKLOG, SAMPLES = 20_000, 1_000, 200_000, 30
#: The lengths of the job behind whose backlog another tenant's run is timed.
LENGTHS = (0.05, 0)


def policies(rig: Rig) -> Iterator[Row]:
    """Timed as a drain is."""
    total, keys = rig.sized(RUNS), rig.sized(KEYS)

    def rate(job: Job[...]) -> float:
        with rig.site() as site:
            tally, has_keys = Tally(total), "key" in job.signature.parameters
            job.using().dispatch_many(
                {"number": each} | ({"key": each % keys} if has_keys else {}) for each in range(total)
            )
            site.worker(processes=2, threads=8, wait=False)
            measured, times = tally.rate(), tally.times()
            check_done(job.name, total)
            in_order = (first < second for key in range(keys) for first, second in pairwise(times[key::keys]))
            assert job is not jobs.ordered or all(in_order), "a run passed an earlier one of its key"
            return measured

    chosen = {"ordered": jobs.ordered, "fair": jobs.fair, "batched": jobs.batched, "plain": jobs.stamp}
    rates = rig.medians(**{name: partial(rate, job) for name, job in chosen.items()})
    yield compare_rates(
        f"{total:,} ordered runs over {keys:,} keys", rates["ordered"], "Plain runs", rates["plain"], 0.6
    )
    yield compare_rates(f"{total:,} runs over {keys:,} fair keys", rates["fair"], "Plain runs", rates["plain"], 0.8)
    yield compare_rates(f"{total:,} runs in batches of 1,000", rates["batched"], "Plain runs", rates["plain"])


def small_tenant(rig: Rig) -> Iterator[Row]:
    """Each sample is the first run of a tenant of its own, while the backlog lasts."""
    samples, backlog = rig.sized(SAMPLES), rig.sized(BACKLOG)

    def wait(length: float | None) -> float:
        with rig.site() as site:
            tally, job = Tally(samples + 1), jobs.stamp if length is None else jobs.fair
            if length is not None:
                jobs.fair.dispatch(samples, key=-1, seconds=length)
                copy_the_run(rig, backlog)
            site.worker(processes=2, threads=8)
            time.sleep(0.5)
            waits = []
            for number in range(samples):
                sent = time.time()
                job.dispatch(number, **({} if length is None else {"key": number, "seconds": length}))
                waits.append(tally.times([number])[0] - sent)
                time.sleep(0.03)
            assert length is None or rig.sql("SELECT count(*) > 1000 FROM taskflow_runs WHERE state = 'queued'") == [
                (True,)
            ]
            return statistics.median(waits) * 1000

    ms = rig.medians(idle=partial(wait, None), **{f"behind {each:g} s": partial(wait, each) for each in LENGTHS})
    for length in LENGTHS:
        ours, bound = ms[f"behind {length:g} s"], 3 * ms["idle"] + length * 1000
        work = f"A small tenant's first start, behind {backlog:,} runs of {length * 1000:g} ms"
        beside = f"An idle start: {ms['idle']:.1f} ms"
        yield Row(work, f"{ours:.1f} ms", beside, "", f"{bound:.1f} ms", ours <= bound, "", ours.spread)


def full_window(rig: Rig) -> Iterator[Row]:
    """One round of admission, in this process."""
    counted = rig.sized(jobs.DAILY - 1000)

    def admitting(already: int) -> float:
        with rig.site():
            rig.sql(
                "INSERT INTO taskflow_starts (job, counts_until) "
                f"SELECT '{jobs.daily.name}', now() + n * interval '0.4 s' + '1 h' FROM generate_series(1, {already}) n"
            )
            gates, pool, took = Gates([jobs.daily]), Pool(10, plan_once=True), []
            for number in range(300):
                if number == 100:  # those have summed up all the starts at once, which really takes a day of vacuums
                    rig.sql("VACUUM taskflow_starts")
                run_id = jobs.daily.dispatch(number)
                with pool.in_use():
                    with reading() as db:
                        gates.look(db)
                    took.append(timed(partial(_admit_one, gates)))
                with transaction() as db:
                    note_starts(db, [claimed := claim(run_id)])
                end(claimed)
            pool.close()
            return Median(took[100:]) * 1000

    ms = rig.medians(full=partial(admitting, counted), empty=partial(admitting, 0))
    work = f"Admitting one run, with {counted:,} starts in its rate's window"
    yield compare_times(work, ms["full"], "An empty window", ms["empty"], 1.1, 1, unit="ms")


def _admit_one(gates: Gates) -> None:
    with transaction() as db:
        assert len(gates.admit(db) or ()) == 1, "the run was not admitted"
