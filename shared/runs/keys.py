"""Idempotency keys: a request that repeats one gets the same run, for as long as that exists."""

import hmac
import json
from collections.abc import Callable

from sqlalchemy import exists, select
from sqlalchemy.orm import Session

from shared.errors import Invalid
from shared.pruning import delete_in_batches
from shared.runs.tables import run_keys
from shared.users.tables import User
from taskflow.database import lock, upsert
from taskflow.history import run_rows
from taskflow.hosting.keys import subkey, subkeys

_PURPOSE = "run keys"
_HAS_ITS_RUN = exists().where(run_rows.c.id == run_keys.c.run_id)


def start_once(db: Session, user: User, key: str, asked: object, start: Callable[[], int]) -> int:
    """The run that this key started before, or else the one that `start` queues in this transaction."""
    lock(db, f"run key {key} of {user.id}")
    if earlier := db.execute(select(run_keys).filter_by(user_id=user.id, key=key).where(_HAS_ITS_RUN)).first():
        if all(earlier.digest != _digest(secret, asked) for secret in subkeys(_PURPOSE)):
            raise Invalid("Idempotency-Key", "It was used before, for a different run.")
        return int(earlier.run_id)
    run_id = start()
    started = {"digest": _digest(subkey(_PURPOSE), asked), "run_id": run_id}
    row = upsert(run_keys).values(user_id=user.id, key=key, **started)
    db.execute(row.on_conflict_do_update(index_elements=["user_id", "key"], set_=started))
    return run_id


def prune_run_keys() -> None:
    delete_in_batches(run_keys, ~_HAS_ITS_RUN)


def _digest(secret: bytes, asked: object) -> str:
    """Keyed, since the arguments are encrypted everywhere else, and short ones could be guessed from a hash."""
    return hmac.new(secret, json.dumps(asked, sort_keys=True).encode(), "sha256").hexdigest()
