"""Tasks for `django.tasks`. Import this only once Django has its settings."""

import asyncio
import math
import sys
import threading
import time

from django.tasks import task

from taskflow.jobs.attempt import current_attempt
from tests.support.django_shop.models import Order


class Declined(Exception):
    class Twice(Exception):
        pass


def use_up_the_time():
    threading.Thread(target=current_attempt().end_if_overdue, args=(math.inf,)).start()


@task
def echo(*args, **kwargs):
    return args, kwargs


@task
def log_in(user, password):
    raise Declined(f"{user} has not got {password}")


@task(takes_context=True)
def flaky(context, failures):
    if context.attempt <= failures:
        raise Declined.Twice(f"attempt {context.attempt}")
    it = context.task_result
    return [it.id, it.status, len(it.errors), it.task.priority]


@task(takes_context=True)
async def count_orders(context, fail=False):
    if fail:
        raise KeyError("no orders")
    return [context.attempt, await Order.objects.acount()]


@task
def misbehave(how):
    if how == "exit":
        sys.exit()
    if how == "hang":
        use_up_the_time()
        while True:
            time.sleep(0.01)
    return object()


@task
async def hang():
    use_up_the_time()
    await asyncio.Event().wait()


@task
def größe():
    return 1


def plain():
    raise AssertionError("This is no task.")
