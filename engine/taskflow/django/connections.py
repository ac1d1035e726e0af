"""Which of Django's databases holds the ledger, and how the engine makes connections of its own to it."""

import sys
from contextlib import suppress
from typing import Any

from django.conf import settings
from django.db import DEFAULT_DB_ALIAS, connections
from django.db.backends.base.base import BaseDatabaseWrapper
from sqlalchemy import URL, Engine, NullPool, create_engine, event

from taskflow.base.errors import BadInput
from taskflow.database.host_engine import prepare_host_engine
from taskflow.database.naming import name_for_the_host
from taskflow.hosting.under_test import is_turned_off

#: How Django reads values and prepares statements, which is not how the engine does.
_OF_THE_ORM = ("cursor_factory", "context", "prepare_threshold")


def ledger_alias() -> str:
    alias: str = getattr(settings, "TASKFLOW_DATABASE", DEFAULT_DB_ALIAS)
    if alias not in connections:
        raise BadInput(f"TASKFLOW_DATABASE is {alias!r}, which is not in DATABASES.")
    return alias


def ledger_connection() -> Any:
    """This thread's."""
    return connections[ledger_alias()]


def is_in_memory(connection: Any) -> bool:
    return connection.vendor == "sqlite" and bool(connection.is_in_memory_db())


def tests_are_running() -> bool:
    """Django's runner and pytest-django both set the environment up before they make their databases."""
    state = getattr(sys.modules.get("django.test.utils"), "_TestState", None)
    return hasattr(state, "saved_data") and not is_turned_off()


def make_engine() -> Engine:
    """It asks Django anew for each connection, since a backend may give a token as the password."""
    theirs: Any = connections.create_connection(ledger_alias())
    name = str(theirs.settings_dict["NAME"] or "")
    if theirs.vendor == "sqlite":
        engine = create_engine(URL.create("sqlite", database=name), poolclass=NullPool)
    elif theirs.vendor == "postgresql":
        url = URL.create(f"postgresql+{theirs.Database.__name__}", theirs.settings_dict["USER"] or None, database=name)
        engine = create_engine(url, poolclass=NullPool)
        event.listen(engine, "do_connect", _take_djangos_parameters)
        if theirs.settings_dict["OPTIONS"].get("assume_role"):
            event.listen(engine, "connect", _assume_role)
    else:
        raise BadInput(
            f"TaskFlow needs PostgreSQL or SQLite, and DATABASES[{theirs.alias!r}] is {theirs.display_name}."
        )
    if not is_in_memory(theirs):  # which only Django's own connection reaches
        prepare_host_engine(engine)
    return engine


def _take_djangos_parameters(_dialect: Any, _record: Any, _arguments: Any, parameters: dict[str, Any]) -> None:
    theirs = connections.create_connection(ledger_alias()).get_connection_params()
    parameters.update({name: value for name, value in theirs.items() if name not in _OF_THE_ORM})


def _assume_role(driver: Any, _record: Any) -> None:
    role = connections.settings[ledger_alias()]["OPTIONS"]["assume_role"]
    with driver.cursor() as cursor:
        cursor.execute("SELECT set_config('role', %s, false)", [role])
    driver.commit()


def prepare_connection(connection: BaseDatabaseWrapper, **_: Any) -> None:
    """For each that Django opens to the ledger's database."""
    theirs: Any = connection
    if theirs.alias != ledger_alias():
        return
    if theirs.vendor == "sqlite":
        # Workers write all the time. A transaction that has read before one of them did could never take the lock.
        theirs.transaction_mode = theirs.transaction_mode or "IMMEDIATE"
    elif theirs.vendor == "postgresql":
        _rename(theirs.connection)


def _rename(driver: Any) -> None:
    """In a worker, so that its transactions are found if it freezes."""
    if name := name_for_the_host(driver.info.parameter_status("application_name")):
        with suppress(driver.Error), driver.cursor() as cursor:  # the ORM's own statement will say what is wrong
            cursor.execute("SELECT set_config('application_name', %s, false)", [name])
            driver.commit()
