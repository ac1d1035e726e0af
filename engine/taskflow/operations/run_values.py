"""A run's arguments and result as operators see them: in JSON's form, with their secrets masked."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from taskflow.base.errors import RunFailed
from taskflow.base.masking import masked
from taskflow.base.stored_values import as_json
from taskflow.database.schema import among
from taskflow.history import UNREADABLE, Run, secrets_of
from taskflow.hosting.keys import Undecryptable, unseal
from taskflow.jobs.results import ENDINGS, result_in
from taskflow.ledger.run_secrets import secrets_by_run
from taskflow.ledger.tables import Cause, runs

#: A listing leaves out arguments that are longer than this as they are stored.
BRIEF_BYTES = 4000


@dataclass(frozen=True)
class Result:
    #: In JSON's form.
    value: Any = None
    #: Why there is none. Only if this is None is `value` what the job returned.
    missing: str | None = None
    cause: str | None = None
    #: Whether one may still come. That can be so of a run that is done.
    pending: bool = False

    def as_fields(self) -> dict[str, Any]:
        """`result` is left out while there is none, so that no program takes that for null."""
        return ({"result": self.value} if self.missing is None else {}) | {"no_result": self.missing}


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


def shown_result(db: Session, run: Run) -> Result:
    """Without waiting for it."""
    row = db.execute(ENDINGS.where(runs.c.id == run.id)).first() if run.finished_at else None
    if row is None or row.pending:
        returning = row and row.awaits_result
        why = "It has committed its work, and has yet to return." if returning else "It has not ended yet."
        return Result(missing=why, cause=run.cause, pending=True)
    try:
        found = result_in(row, typed=False)
    except Undecryptable:
        return Result(missing=f"It cannot be read {UNREADABLE}.", cause=row.cause or Cause.NO_RESULT)
    if isinstance(found, RunFailed):
        return Result(missing=masked(str(found), secrets_of(db, run.id)), cause=found.cause)
    return Result(strict_json(found))


def strict_json(value: Any) -> Any:
    """JSON has no NaN or Infinity, and most parsers refuse them, so they become text."""
    return json.loads(json.dumps(value), parse_constant=str)


def as_text(value: Any) -> str:
    return json.dumps(value, indent=2, ensure_ascii=False)


def _opened(sealed: str | None) -> dict[str, Any]:
    return dict(strict_json(as_json(unseal(sealed)))) if sealed else {}
