"""Which run starts next, with and without Redis."""

from collections import Counter
from datetime import timedelta

from taskflow import clock, job
from taskflow.ledger.claims import Ending
from taskflow.ledger.messages.publisher import flush_publisher
from tests.support.jobs import quick
from tests.support.ledger import change, claim, end, run


def started(worker, most=1000):
    order = []
    flush_publisher()
    while len(order) < most and (taken := worker.take() or worker.take()):
        order += taken
        worker.execute(*taken.values())
    return order


def test_higher_priority_starts_first_and_equals_keep_their_order(driver, parts):
    urgent = job("urgent", priority=50)(lambda: None)
    low, first, second = quick.using(priority=-100).dispatch(), quick.dispatch(), quick.dispatch()
    high, highest = urgent.dispatch(), urgent.using(priority=100).dispatch()
    later = urgent.using(priority=100, delay=600).dispatch()

    assert started(parts(threads=1)) == [highest, high, first, second, low]
    assert run(later).state == "queued"


def test_priority_overtakes_a_backlog_after_a_retry_and_the_loss_of_redis(driver, parts):
    quick.using().dispatch_many([{}] * 600)
    worker = parts(threads=1)
    started(worker, most=2)
    urgent = quick.using(priority=1).dispatch()
    end(claim(urgent), Ending.FAILED, "Broken")
    change(urgent, run_at=clock.now() - timedelta(milliseconds=1))
    flush_publisher()
    if driver:
        driver.client.flushall()

    assert started(worker, most=1) == [urgent]


def test_weights_share_the_starts_and_an_empty_queue_saves_no_turns(driver, parts):
    @job("waits")
    async def waits():
        """So that a round for async runs may be the one that finds a plain run."""

    worker = parts(threads=1, queues=["high:3,low:1"])
    quick.using(queue="high").dispatch_many([{}] * 50)
    assert len(started(worker, most=12)) == 12
    quick.using(queue="low").dispatch_many([{}] * 20)
    quick.using(queue="other").dispatch()

    assert Counter(run(each).queue for each in started(worker, most=24)) == {"high": 18, "low": 6}


def test_one_round_serves_many_queues_and_a_lost_redis_is_refilled_for_all(redis, parts):
    ids = [quick.using(queue=f"queue-{number % 30}").dispatch() for number in range(90)]
    flush_publisher()
    redis.client.flushall()
    assert sorted(parts(threads=100).take()) == ids
