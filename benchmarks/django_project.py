"""A Django project that queues work on one side, and prints how much of it in a second."""

import sys
import time
from collections.abc import Callable

import django
from django.conf import settings
from django.core.management import call_command
from django.db import transaction

from tests.support.django_project import database_of


def nothing(number: int) -> None:
    pass


def set_up(side: str, url: str) -> Callable[..., object]:
    if side == "taskflow":
        from taskflow import job

        settings.configure(DATABASES={"default": database_of(url)}, INSTALLED_APPS=["taskflow.django"])
        django.setup()
        return job("nothing")(nothing).dispatch
    backend = {"default": {"BACKEND": "django_tasks_db.DatabaseBackend"}}
    settings.configure(DATABASES={"default": database_of(url)}, INSTALLED_APPS=["django_tasks_db"], TASKS=backend)
    django.setup()
    call_command("migrate", verbosity=0)
    if django.VERSION >= (6,):
        from django.tasks import task
    else:
        from django_tasks import task
    globals()["nothing"] = found_by_name = task(nothing)
    return found_by_name.enqueue


def main(side: str, way: str, url: str, warm_up: str, total: str) -> None:
    queue = set_up(side, url)
    queue = transaction.atomic(queue) if way == "atomic" else queue
    for number in range(int(warm_up)):
        queue(number=number)
    began = time.perf_counter()
    for number in range(int(total)):
        queue(number=number)
    print(int(total) / (time.perf_counter() - began))


if __name__ == "__main__":
    main(*sys.argv[1:])
