"""A run's arguments and result as operators see them: in JSON's form, with their secrets masked."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from taskflow.base.masking import masked
from taskflow.base.stored_values import as_json
from taskflow.database.schema import among
from taskflow.history import UNREADABLE, Run, secrets_of
from taskflow.hosting.keys import Undecryptable, unseal
from taskflow.ledger.run_secrets import secrets_by_run
from taskflow.ledger.tables import runs
from taskflow.operations.step_history import Result, shown_result, strict_json

#: A listing leaves out arguments that are longer than this as they are stored.
BRIEF_BYTES = 4000


def masked_arguments(db: Session, run: Run) -> dict[str, Any] | str:
    """Those that it was given, without the defaults, or else why they cannot be read."""
    try:
        values = _opened(db.scalar(select(runs.c.arguments).where(runs.c.id == run.id)))
    except Undecryptable:
        return UNREADABLE
    return dict(masked(values, secrets_of(db, run.id)))


def masked_result(db: Session, run: Run) -> Result:
    """A secret of its tree is masked in the result too, under whatever name."""
    result = shown_result(db, run)
    if result.value is None:
        return result
    return replace(result, value=masked(result.value, secrets_of(db, run.id)))


def brief_arguments(db: Session, listed: Sequence[Run]) -> dict[int, str]:
    """By each run's id, a line such as `page=13, source="shop"`. An entry's runs all have the same, and get none."""
    ids = [run.id for run in listed if not run.schedule]
    short = among(runs.c.id, "ids", ids) & (func.length(runs.c.arguments) <= BRIEF_BYTES)
    rows = db.execute(select(runs.c.id, runs.c.arguments).where(short)).all()
    lines, secrets = {}, secrets_by_run(db, [row.id for row in rows])
    for run_id, sealed in rows:
        try:
            values = masked(_opened(sealed), secrets.get(run_id, ()))
        except Undecryptable:
            continue
        lines[run_id] = ", ".join(f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in values.items())
    return lines


def _opened(sealed: str | None) -> dict[str, Any]:
    return dict(strict_json(as_json(unseal(sealed)))) if sealed else {}
