"""How long a dispatch takes in Django, beside the database backend of django-tasks."""

import os
import sys
from collections.abc import Iterator
from functools import partial

from benchmarks.rig import Rig
from benchmarks.rows import Row, compare_rates
from benchmarks.starting import DISPATCHES, WARM_UP

_TABLES = {"taskflow": "taskflow_runs", "django_tasks": "django_tasks_database_dbtaskresult"}
_WORK = {"alone": "One dispatch after another in Django", "atomic": "The same, each in an `atomic()`"}


def dispatching(rig: Rig) -> Iterator[Row]:
    """No worker runs. Each side has a process, with Django's default settings for the database."""
    total = rig.sized(DISPATCHES)

    def rate(side: str, way: str) -> float:
        with rig.site() as site:
            words = (side, way, rig.postgres.url(rig.database), WARM_UP, total)
            variables = {"TASKFLOW_KEY": os.environ["APP_KEY"], "TASKFLOW_MODULES": None}
            result = site.run(sys.executable, "-m", "benchmarks.django_project", *words, **variables)
            assert rig.sql(f"SELECT count(*) FROM {_TABLES[side]}") == [(WARM_UP + total,)], result.stderr
            return float(result.stdout)

    for way, work in _WORK.items():
        rates = rig.medians(**{side: partial(rate, side, way) for side in _TABLES})
        yield compare_rates(work, rates["taskflow"], "django-tasks' `enqueue`", rates["django_tasks"], 1)
