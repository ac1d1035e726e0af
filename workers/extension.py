"""What the task service adds to the engine's alerts, metrics, checks, commands, pruning and migrations."""

from collections.abc import Iterable, Mapping
from typing import Any

import click
from sqlalchemy import Connection, func, select
from sqlalchemy.orm import Session

from shared.checks import CHECKS
from shared.discovery import import_all
from shared.exports.findings import export_findings
from shared.exports.tables import IS_PENDING, Export
from shared.mail.findings import mail_findings, still_stands
from shared.mail.history import prune_deliveries
from shared.runs.keys import prune_run_keys
from shared.runs.starters import prune_starters
from shared.storage import StorageError, storage_identity
from shared.tasks.reminder_times import DEFAULT_ENTRY
from shared.users.sessions import prune_logins
from shared.users.throttle import prune_throttles
from taskflow.hosting import Check, Extension, Finding


class ServiceExtension(Extension):
    finding_keys = ("mail", "mail-sender", "exports")
    paused_with: Mapping[str, str] = {"tasks:remind-at": DEFAULT_ENTRY}

    def findings(self, db: Session) -> Iterable[Finding]:
        return [*mail_findings(db), *export_findings(db)]

    def confirms(self, finding: Finding) -> bool:
        return still_stands(finding)

    def checks(self) -> Iterable[Check]:
        return CHECKS

    def gauges(self, db: Session) -> Iterable[tuple[str, str, float]]:
        pending = db.execute(select(func.count()).select_from(Export).where(IS_PENDING)).scalar_one()
        return [("exports_pending", "Exports that are pending.", pending)]

    def worker_details(self) -> Mapping[str, Any]:
        try:
            return {"storage": storage_identity()}
        except StorageError as error:
            return {"storage": str(error)}

    def pending_migrations(self, connection: Connection) -> list[str]:
        from shared.migrations import pending_of_service  # Alembic is slow to import, and few processes need it

        return pending_of_service(connection)

    def migrate(self, connection: Connection) -> None:
        from shared.migrations import upgrade_service

        upgrade_service(connection)

    def commands(self) -> Iterable[click.Command]:
        found = (each for module in import_all("cli.commands") for each in vars(module).values())
        return [each for each in found if isinstance(each, click.Command)]

    def prune(self, days: int) -> Mapping[str, int]:
        prune_throttles()
        prune_run_keys()
        prune_starters()
        prune_logins()
        return {"mail deliveries": prune_deliveries(days=days)}
