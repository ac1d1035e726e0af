"""Loading the service's jobs and schedule, for a script."""

import taskflow
from taskflow.hosting import adopt_named


def load() -> None:
    adopt_named("workers.host:service")
    taskflow.load()
