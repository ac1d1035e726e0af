"""Keeping the app's own Alembic from writing a migration that drops the engine's tables."""

from typing import Any

from alembic.autogenerate import comparators

from taskflow.ledger.tables import runs
from taskflow.migrations import include_name


@comparators.dispatch_for("schema")
def _leave_alone(context: Any, upgrade: Any, _schemas: object) -> Any:
    if runs.name in context.table_key_to_table:  # then these are the engine's own migrations
        return
    # From 1.18 on, Alembic calls this before it compares the tables. Until then, it does so afterwards.
    context._name_filters.append(include_name)
    upgrade.ops[:] = [each for each in upgrade.ops if include_name(getattr(each, "table_name", None), "table", None)]
