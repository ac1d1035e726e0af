"""What Django loads for `taskflow.django`."""

from typing import Any, TextIO

from django.apps import AppConfig
from django.core import checks
from django.core.management.base import CommandError
from django.db.models.signals import post_migrate, pre_migrate
from sqlalchemy.exc import DBAPIError

from taskflow.base.errors import Refused
from taskflow.database import cause_of, engine
from taskflow.django.connections import ledger_alias
from taskflow.django.host import install
from taskflow.hosting import current_host


class TaskFlowConfig(AppConfig):
    name = "taskflow.django"
    label = "taskflow"
    verbose_name = "TaskFlow"

    def ready(self) -> None:
        install()
        pre_migrate.connect(_migrate, sender=self)
        post_migrate.connect(_flush, sender=self)
        checks.register(_check_settings)


def _migrate(*, using: str, verbosity: int, stdout: TextIO | None = None, **_: Any) -> None:
    """First, so that a data migration may dispatch. It is also told when a test's database is made without any."""
    if using != ledger_alias():
        return
    from taskflow import migrations  # Alembic is slow to import

    try:
        if current_host().under_test:
            with engine().begin() as connection:
                applied = migrations.upgrade(connection)
        else:
            applied = migrations.migrate()
    except (Refused, DBAPIError) as error:
        raise CommandError(f"TaskFlow's tables could not be migrated. {cause_of(error)}") from error
    for each in applied if verbosity and stdout else ():
        print(f"Applied TaskFlow's {each}.", file=stdout, end="")


def _flush(*, using: str, **details: Any) -> None:
    """A TransactionTestCase ends with `flush`, which empties only models' tables, and sends this without a plan."""
    if "plan" not in details and using == ledger_alias() and current_host().under_test:
        from taskflow.migrations import for_tests

        for_tests.erase()


def _check_settings(**_: Any) -> list[checks.CheckMessage]:
    try:
        current_host().settings()
    except Refused as error:
        return [checks.Error(str(error), id="taskflow.E001")]
    return []
