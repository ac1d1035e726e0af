"""Telling which runs have failed alike. Their messages are encrypted, so that cannot be left to SQL."""

import hmac
import re
from collections import defaultdict
from collections.abc import Iterator
from datetime import datetime
from functools import cache
from typing import NamedTuple

from sqlalchemy import ColumnElement, func, select
from sqlalchemy.orm import Session

from taskflow.base.errors import BadInput
from taskflow.base.masking import masked
from taskflow.base.redaction import MASK
from taskflow.hosting.keys import Undecryptable, subkey, unseal
from taskflow.ledger.endings import COUNTED_AS
from taskflow.ledger.run_secrets import own_secrets
from taskflow.ledger.tables import FAILED, ended_as, runs

#: A `Cause` where one applies, or else the exception's class.
FAILURE_CAUSE = func.coalesce(runs.c.cause, runs.c.reason)
#: Of each job and cause, so many of the newest have their messages read.
MAX_READ = 20_000
_DIGITS = 10
#: An address, a word with a digit, or an id such as cus_NffrFeUf. Each is tried only where a word starts.
_ID = re.compile(
    r"(?<![\w.+-])[\w.+-]++@[\w.-]++|(?<![\w-])(?:(?=[\w-]*?\d)[\w-]++|[a-z]{2,6}_(?=[a-z]*+[A-Z])[A-Za-z]{8,}+)"
)
_IDS_IN_A_ROW = re.compile(r"#(?:[\s'\",.:/+]*+#)++")


class Failure(NamedTuple):
    id: int
    job: str
    cause: str
    finished_at: datetime
    #: Equal for the runs of a job whose cause and message differ only in ids, numbers and secrets.
    group: str


def failures(db: Session, *conditions: ColumnElement[bool]) -> Iterator[Failure]:
    """In no order."""
    place = func.row_number().over(partition_by=(COUNTED_AS, FAILURE_CAUSE), order_by=runs.c.id.desc())
    placed = select(runs.c.id, place.label("place")).where(ended_as(FAILED), *conditions).subquery()
    columns = (runs.c.id, COUNTED_AS, FAILURE_CAUSE, runs.c.finished_at, runs.c.error)
    newest = select(*columns).join_from(placed, runs, runs.c.id == placed.c.id).where(placed.c.place <= MAX_READ)
    key, of_cause = subkey("failure groups"), cache(_without_ids)
    alike: dict[tuple[str, str, str], list[tuple[int, str, datetime, str]]] = defaultdict(list)
    for run_id, job, cause, finished_at, error in db.execute(newest):
        message = _message(error)
        alike[job, of_cause(cause), _without_ids(message)].append((run_id, cause, finished_at, message))
    # Or the groups would show which runs have the same secret. One run's stand for those of all that read alike.
    secrets = dict(own_secrets(db, [max(each)[0] for each in alike.values()]))
    for (job, kind, _), each in alike.items():
        example, _, _, message = max(each)
        shown = _without_ids(masked(message, secrets.get(example, ())).replace(MASK, "#"))
        # Keyed, since it travels in links and a message may hold what no mask knows of.
        group = hmac.new(key, f"{job}\n{kind}\n{shown}".encode(), "sha256").hexdigest()[:_DIGITS]
        yield from (Failure(run_id, job, cause, finished_at, group) for run_id, cause, finished_at, _ in each)


def group_name(typed: str) -> str:
    if not re.fullmatch(rf"[0-9a-f]{{{_DIGITS}}}", name := typed.strip().lower()):
        raise BadInput(f"{typed[:60]!r} is no group of failures. `taskflow queue:failed --grouped` lists them.")
    return name


def _message(sealed: str | None) -> str:
    """Only its first line, since a database's error goes on with the statement's values."""
    try:
        return unseal(sealed).strip().partition("\n")[0] if sealed else ""
    except Undecryptable:
        return ""


def _without_ids(text: str) -> str:
    return _IDS_IN_A_ROW.sub("#", _ID.sub("#", text))
