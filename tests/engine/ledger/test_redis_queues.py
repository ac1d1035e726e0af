from datetime import timedelta

import fakeredis

from taskflow import clock
from taskflow.ledger.messages import redis_queues
from taskflow.ledger.messages.redis_queues import Message, RedisQueues


def test_queue_holds_each_id_once_oldest_first_and_expires():
    queues, now = RedisQueues(fakeredis.FakeRedis(), "ours"), clock.now()
    messages = [Message(run_id, "mail", now) for run_id in (10, 9, 100)] + [Message(500, "mail", now - timedelta(1))]

    assert queues.publish(messages) == {"mail": 4}
    assert queues.publish(messages) == {"mail": 0}
    assert queues.client.ttl("taskflow:ours:queue:mail") > 0
    assert queues.take({"default": 8, "mail": 5, "later": 8}, 3) == {"default": [], "mail": [500, 9, 10]}
    assert queues.take({"mail": 8, "later": 8}, 8) == {"mail": [100], "later": []}


def test_take_leaves_what_is_below_a_priority():
    queues = RedisQueues(fakeredis.FakeRedis(), "ours")
    queues.publish(Message(10 + priority, "mail", clock.now(), priority) for priority in range(-2, 3))
    taken = [queues.take({"mail": 8}, 8, {"mail": lowest})["mail"] for lowest in (3, 1, 1, 0, -1)]
    assert taken == [[], [12, 11], [], [10], [9]]


def test_queue_that_nobody_reads_is_bounded(monkeypatch):
    monkeypatch.setattr(redis_queues, "MAX_MESSAGES", 3)
    queues = RedisQueues(fakeredis.FakeRedis(), "ours")
    queues.publish(Message(run_id, "mail", clock.now()) for run_id in range(1, 10))
    assert queues.take({"mail": 10}, 10) == {"mail": [1, 2, 3]}
