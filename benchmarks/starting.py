"""How long a dispatch takes, and how soon idle workers start it."""

import statistics
import time
from collections.abc import Callable, Iterator

from benchmarks import jobs
from benchmarks.draining import start_celery
from benchmarks.rig import Rig, cpu_share, worker_processes
from benchmarks.rows import Row, compare_rates, compare_times
from benchmarks.tally import Tally, check_done
from taskflow.ledger.messages.publisher import publisher
from tests.support.ledger import count_runs, reaches

DISPATCHES = 2_000
SAMPLES = 60
#: Calls that are made first and not timed, since they connect and fill caches.
WARM_UP = 10


def dispatching(rig: Rig) -> Iterator[Row]:
    """No worker runs. TaskFlow's time includes publishing the last run to Redis."""
    total = rig.sized(DISPATCHES)

    def taskflow() -> float:
        with rig.site():
            measured = dispatch_rate(rig, jobs.stamp.dispatch, lambda: publisher().flush(30))
            client = rig.redis.client
            published = sum(map(client.zcard, client.scan_iter("*default*", _type="zset")))
            assert count_runs() == published == WARM_UP + total, "a run was not recorded, or not published"
            return measured

    rates = rig.medians(taskflow=taskflow, celery=lambda: celery_dispatch_rate(rig))
    yield compare_rates("One dispatch after another", rates["taskflow"], "Celery's `delay`", rates["celery"], 1)


def latency(rig: Rig) -> Iterator[Row]:
    total = WARM_UP + rig.sized(SAMPLES)

    def taskflow() -> float:
        with rig.site() as site:
            site.worker(processes=2, threads=8)
            waited = median_wait(jobs.stamp.dispatch, total)
            check_done(jobs.stamp.name, total)
            return waited

    ms = rig.medians(taskflow=taskflow, celery=lambda: celery_wait(rig, total))
    work = "From dispatch to start, idle"
    yield compare_times(work, ms["taskflow"], "Celery with its default pool", ms["celery"], 1.25, 1, unit="ms")


def idling(rig: Rig) -> Iterator[Row]:
    with rig.site() as site:
        worker = site.worker(processes=2, threads=8)
        median_wait(jobs.stamp.dispatch, WARM_UP + 1)
        share = rig.medians(taskflow=lambda: cpu_share(worker_processes(worker.pid), 10))["taskflow"]
    yield Row("An idle worker process", f"{share:.1f}% of a core", "", "", "2%", share < 2)


def spreading(rig: Rig) -> Iterator[Row]:
    def eight_jobs() -> float:
        with rig.site() as site:
            site.worker(threads=4)
            site.worker(threads=4)
            ended = [reaches(run_id, "done") for run_id in [jobs.sleep.dispatch(5) for _ in range(8)]]
            return float((max(run.finished_at for run in ended) - ended[0].created_at).total_seconds())

    seconds = rig.medians(taskflow=eight_jobs)["taskflow"]
    yield Row(
        "Eight 5 s jobs, two workers of four threads",
        f"{seconds:.2f} s",
        "5 s",
        f"{seconds / 5:.2f}×",
        "6 s",
        seconds <= 6,
    )


def dispatch_rate(rig: Rig, dispatch: Callable[[int], object], finish: Callable[[], object] = lambda: None) -> float:
    for number in range(WARM_UP):
        dispatch(number)
    began = time.perf_counter()
    for number in range(total := rig.sized(DISPATCHES)):
        dispatch(number)
    finish()
    return total / (time.perf_counter() - began)


def celery_dispatch_rate(rig: Rig) -> float:
    with rig.site():
        from benchmarks.peers.on_celery import stamp

        measured = dispatch_rate(rig, stamp.delay)
        assert rig.redis.client.llen("celery") == WARM_UP + rig.sized(DISPATCHES), "a message was not published"
        return measured


def celery_wait(rig: Rig, total: int) -> float:
    with rig.site() as site:
        from benchmarks.peers.on_celery import stamp

        start_celery(site, "prefork")
        return median_wait(stamp.delay, total)


def median_wait(dispatch: Callable[[int], object], total: int) -> float:
    """In milliseconds, from before the call to the job's first line. Each is sent 50 ms after the last has started."""
    tally, waits = Tally(total), []
    for number in range(total):
        sent = time.time()
        dispatch(number)
        time.sleep(0.05)
        waits.append(tally.times([number])[0] - sent)
    return statistics.median(waits[WARM_UP:]) * 1000
