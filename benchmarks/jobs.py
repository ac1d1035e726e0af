"""TaskFlow's side of the benchmarks."""

import time

from benchmarks import work
from taskflow import current_run, job
from taskflow.ledger.retention import prune_history

LIMITED_PER_SECOND, DAILY = 10, 200_000

stamp = job("bench:stamp")(work.stamp)
write = job("bench:write")(work.write)
probe = job("bench:probe", queue="other")(work.stamp)


@job("bench:noop")
def noop(number: int) -> None:
    pass


@job("bench:sleep")
def sleep(seconds: float) -> None:
    time.sleep(seconds)


@job("bench:keyed", concurrency=1, concurrency_key="key")
def keyed(number: int, key: int) -> None:
    work.stamp(number)


@job("bench:limited", rate=f"{LIMITED_PER_SECOND}/s")
def limited(number: int) -> None:
    pass


@job("bench:steps")
def steps(first: int, count: int) -> None:
    run = current_run()
    for number in range(first, first + count):
        run.step(f"step-{number}", work.step, number)


@job("bench:echo")
def echo(number: int) -> int:
    return number


@job("bench:fan-out")
def fan_out(parts: int) -> int:
    return sum(current_run().gather("parts", map(echo.part, range(parts))))


@job("bench:ordered", order_key="key")
def ordered(number: int, key: int) -> None:
    work.stamp(number)


@job("bench:fair", fair_key="key")
def fair(number: int, key: int, seconds: float = 0) -> None:
    work.stamp(number)
    if seconds:
        time.sleep(seconds)


@job("bench:daily", rate=f"{DAILY}/day")
def daily(number: int) -> None:
    pass


@job("bench:batched", batch=1000)
def batched(number: list[int]) -> None:
    for each in number:
        work.stamp(each)


@job("bench:keyed-noop", concurrency=1, concurrency_key="key")
def keyed_noop(key: int) -> None:
    pass


@job("bench:two-steps", order_key="key")
def two_steps(key: int) -> None:
    for name in ("first", "second"):
        current_run().step(name, abs, key)


@job("bench:prune")
def prune(kept_seconds: float) -> None:
    prune_history(days=kept_seconds / 86400, failed_days=1)
