"""Hearing of a change to a session's objects as it is made, and so in the task or thread that makes it."""

from collections.abc import Callable
from typing import Any
from weakref import ref

from sqlalchemy import event
from sqlalchemy.orm import InstanceState, Session


class _Modified(set[InstanceState[Any]]):
    """The identity map's own set. An event would have to be on every attribute of every model."""

    tell: Callable[[], None]

    def add(self, state: InstanceState[Any]) -> None:
        super().add(state)
        self.tell()


def on_each_change(db: Session, listener: Callable[[Session | None], None]) -> None:
    """For one transaction. That is when an object is added, deleted, or first assigned to."""
    if isinstance(db.identity_map._modified, _Modified):
        return
    noted = ref(db)
    db.identity_map._modified = modified = _Modified(db.identity_map._modified)
    modified.tell = lambda: listener(noted())

    def delete(instance: object) -> None:
        """Its event comes only with the flush."""
        if (it := noted()) is not None:
            type(it).delete(it, instance)
            listener(it)

    if vars(db).setdefault("delete", delete) is delete:  # which outlasts a close, as a listener does
        event.listen(db, "after_attach", lambda it, _instance: listener(it))
