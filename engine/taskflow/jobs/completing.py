"""The block whose writes commit together with the run's finish."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import Context, copy_context
from functools import partial
from typing import TYPE_CHECKING, Any, cast

from sqlalchemy.orm import Session
from sqlalchemy.util import greenlet_spawn

from taskflow.base.errors import Permanent
from taskflow.base.forks import ForkEndsHere
from taskflow.database import open_transaction, transaction
from taskflow.database.async_drivers import async_session_of, is_async
from taskflow.database.belonging import session_to_complete
from taskflow.database.commit_actions import refusing_commits
from taskflow.database.host_engine import stood_in_for
from taskflow.database.host_work import uncommitted
from taskflow.database.joining import AnyAsyncSession, AnySession, session_of, unflushed
from taskflow.database.transactions import NOT_THE_CHILDS
from taskflow.hosting import current_host
from taskflow.jobs.attempt import Attempt
from taskflow.ledger.claims import Ending, Outcome

if TYPE_CHECKING:
    from sqlalchemy.ext.asyncio import AsyncSession


class Completing:
    """`async with` takes the steps of `with`: in a greenlet for an `AsyncSession`, or else in the host's thread."""

    _block: AbstractContextManager[Session]
    #: Of the block in the host's thread, whose two ends must have the same.
    _context: Context | None = None

    def __init__(self, attempt: Attempt, session: "AnySession | AnyAsyncSession | None") -> None:
        self._attempt, self._given = attempt, None if session is None else session_of(session)

    def __enter__(self) -> Session:
        self._block = _completing(self._attempt, self._given)
        return self._block.__enter__()

    def __exit__(self, *error: Any) -> None:
        self._block.__exit__(*error)

    async def __aenter__(self) -> "AsyncSession":
        if self._given is None and current_host().transactions:
            self._context = copy_context()
            return cast("AsyncSession", await self._in_the_hosts_thread(self.__enter__))
        if self._given is None and (engine := current_host().engine) and engine in stood_in_for:
            self._given = await greenlet_spawn(session_to_complete)
        if not (session := self._given and is_async(self._given) and async_session_of(self._given)):
            raise Permanent(
                "`async with completing()` needs an AsyncSession that can commit with the run, as in "
                "completing(session). For any other transaction, write a plain `with`."
            )
        await greenlet_spawn(self.__enter__)
        return session

    async def __aexit__(self, *error: Any) -> None:
        await (self._in_the_hosts_thread if self._context else greenlet_spawn)(self.__exit__, *error)

    async def _in_the_hosts_thread(self, end: Callable[..., object], *error: Any) -> object:
        assert self._context is not None
        return await current_host().in_a_thread(partial(self._context.run, end, *error), of="commits")


@contextmanager
def _completing(attempt: Attempt, session: Session | None) -> Iterator[Session]:
    if attempt.stored or open_transaction():
        raise RuntimeError("Use completing() once in a run, and not inside another transaction.")
    with transaction(session_to_complete() if session is None else session) as db:
        try:
            attempt.is_completing = True
            with ForkEndsHere(NOT_THE_CHILDS), refusing_commits(db, attempt.fail_with):
                yield db
        finally:
            attempt.is_completing = False
        if attempt.workflow:
            attempt.workflow.refuse_to_finish_early()
        if uncommitted(besides=db):
            raise Permanent(
                "completing() ended while another session of the app's had changes that were not committed. "
                "Give it that session, as in completing(session), or commit that one first."
            )
        with unflushed(db):
            attempt.end_in(db, Outcome(Ending.DONE, awaits_result=attempt.may_return))
