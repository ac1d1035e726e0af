"""The host's lifespan, in a process that runs jobs. It is one task, on the event loop that async jobs use."""

import asyncio
import threading
import traceback
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from contextvars import Context
from typing import Self

from taskflow.base.errors import Refused
from taskflow.base.redaction import redact
from taskflow.base.tasks import Task, call_on_the_loop
from taskflow.hosting import current_host
from taskflow.hosting.logs.background import BackgroundLog

log = BackgroundLog(__name__)
#: An app may load a large model there.
START_SECONDS = 300
#: Less than a stopped worker or an isolated attempt's child gets before it is killed.
STOP_SECONDS = 8


class Lifespan(AbstractContextManager["Lifespan"]):
    """As a context manager, or through `enter` and `leave`, which two threads may call."""

    def __init__(self) -> None:
        self._task: Task | None = None
        self._has_started = False
        self._settled, self._ended = threading.Event(), threading.Event()
        self._leaving = asyncio.Event()
        self._failure = "it was cancelled."

    def __enter__(self) -> Self:
        self.enter()
        return self

    def __exit__(self, *_: object) -> None:
        self.leave()

    def enter(self) -> None:
        """Raises `Refused` if it fails, or takes too long."""
        try:
            lifespan = current_host().lifespan()
        except Exception as error:
            raise Refused(f"The app's lifespan could not start: {_describe(error)}") from None
        if lifespan is None:
            return
        task = Context().run(Task, self._hold(lifespan), None)
        task.start(self._note_its_end)
        try:
            if not self._settled.wait(START_SECONDS):
                raise Refused(f"The app's lifespan has not started after {START_SECONDS:g} s.")
        except BaseException:  # or a Ctrl-C
            task.cancel()
            self._ended.wait(STOP_SECONDS)
            raise
        if not self._has_started:
            raise Refused(f"The app's lifespan could not start: {self._failure}")
        self._task = task

    def trouble(self) -> str | None:
        """Whether it has ended too soon, as when a task in its group fails, and so has closed what the jobs need."""
        return (
            f"The app's lifespan has ended by itself: {self._failure}" if self._task and self._ended.is_set() else None
        )

    def leave(self) -> None:
        """The jobs' work is stored by now, so a failure is only logged."""
        task, self._task = self._task, None
        if task is None:
            return
        call_on_the_loop(self._leaving.set)
        if not self._ended.wait(STOP_SECONDS):
            task.cancel()
            log.error("The app's lifespan has not ended after %g s, and is cancelled.", STOP_SECONDS)
        elif self._failure:
            log.error("The app's lifespan did not end cleanly: %s", self._failure)

    def _note_its_end(self) -> None:
        self._ended.set()
        self._settled.set()

    async def _hold(self, lifespan: AbstractAsyncContextManager[object]) -> None:
        """A task group or a cancel scope must be left in the task that entered it."""
        try:
            async with lifespan:
                self._has_started = True
                self._settled.set()
                await self._leaving.wait()
                self._failure = ""
        except BaseException as error:
            self._failure = _describe(error)


def _describe(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    frames = traceback.extract_tb(error.__traceback__)
    place = f" at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
    return redact(f"{type(error).__name__}{place}: {error}")
