"""Which runner an attempt goes to."""

from collections.abc import Callable
from functools import partial

from taskflow.jobs.attempt import Attempt
from taskflow.worker.runners import OnFree, Runner
from taskflow.worker.runners.children import ChildRunner
from taskflow.worker.runners.folder import Folder
from taskflow.worker.runners.forking import Forker
from taskflow.worker.runners.loop import LoopRunner
from taskflow.worker.runners.memory import Memory
from taskflow.worker.runners.threads import ThreadRunner
from taskflow.worker.scope import Scope


class Runners:
    """To the other stages, the three are one runner."""

    def __init__(self, scope: Scope, threads: ThreadRunner, forker: Forker, folder: Folder) -> None:
        self.threads, self.children = threads, ChildRunner(forker)
        self.loop = LoopRunner(scope.threads, scope.async_runs, lambda: self.on_room())
        self.folder, self.memory = folder, Memory()
        #: Called when `async_room` has grown.
        self.on_room: Callable[[], None] = lambda: None
        self._scope = scope

    def start(self, attempt: Attempt, on_free: OnFree) -> None:
        claim, scope = attempt.claim, self._scope
        if claim.suspect or claim.job in scope.isolated_jobs or self.folder.is_away():
            self.children.start(attempt, on_free)
        else:
            runner: Runner = self.loop if claim.job in scope.async_jobs else self.threads
            runner.start(attempt, partial(self._free_here, on_free))

    def async_room(self) -> int:
        """How many more async runs it could start at once, whatever number are in flight."""
        if self.folder.is_away():
            return max(self._scope.threads - len(self.children.attempts), 0)
        return self.loop.room()

    def _free_here(self, on_free: OnFree, ended: Attempt) -> None:
        self.memory.note(ended)
        self.folder.come_back()
        on_free(ended)
