"""An async workflow's steps run side by side, and end for it one at a time, in the same order in every pass.

After each end, the workflow's tasks run until they all wait again. When only waits are left, the run is suspended.
"""

import asyncio
import threading
import time
from contextlib import suppress
from typing import Any

from taskflow.base.errors import Interrupted, Permanent, Suspended
from taskflow.base.event_loop import scope
from taskflow.base.tasks import in_a_thread
from taskflow.jobs.workflow.actions import Action
from taskflow.jobs.workflow.flights import TICK_SECONDS, Flight, State
from taskflow.jobs.workflow.replay import INTERRUPTED, Replay
from taskflow.jobs.workflow.step import CALLS
from taskflow.jobs.workflow.surroundings import Surroundings, unseen
from taskflow.ledger.workflow_tables import Kind

#: A pass that has only waits left stays this long for a timeout of asyncio's, which may be about to fire.
TIMER_SECONDS = 2
#: It stays this long for whatever else its code awaits outside steps. So does a recorded step, for those before it.
PATIENCE_SECONDS = 30


class Sequencer:
    def __init__(self, replay: Replay, package: str) -> None:
        self.loop = asyncio.get_running_loop()
        self._replay, self._code = replay, Surroundings(package)
        self._flights: list[Flight] = []
        self._news = asyncio.Event()
        self._driver: asyncio.Task[None] | None = None
        self._moved_at = time.monotonic()
        self._given_up_on: set[int] = set()
        self._last_replayed: Flight | None = None
        #: Once the job has ended, the kinds of step that may still start, and what to set when none is running.
        self._closing: tuple[set[Kind], threading.Event] | None = None

    async def take(self, action: Action) -> Any:
        step = action.step
        self._flights.append(flight := Flight(action, asyncio.current_task(), self._code.timers_fired))
        if not self._driver or self._driver.done():
            self._driver = self.loop.create_task(self._drive())
        try:
            try:
                with self._replay:
                    value = await self._see_through(flight)
            except (Suspended, Interrupted):
                await self._wait(flight, State.PARKED)  # the other steps get to record their effects first
                raise
        except asyncio.CancelledError:
            if self._replay.journal.owner.outcome:  # it is not the workflow that has cancelled it
                self._replay.stopped = self._replay.stopped or INTERRUPTED
            if not (self._replay.stopped or self._closing):
                step.timers = self._code.timers_fired - flight.fired
                action.cancel()
            raise
        finally:
            self._replay.under_way.discard(step)
            self._flights.remove(flight)
            self._moved()
        if step.failure is not None:
            step.is_unseen = unseen(flight.task)
            raise step.failure
        return value

    def close(self, *, has_returned: bool) -> None:
        """From the job's thread, once its function has ended. The steps that are running get to record their effects.

        If it has returned, so do those that it has left to a task.
        """
        closed = threading.Event()
        if self.loop.is_running():
            self.loop.call_soon_threadsafe(self._close, set(Kind) if has_returned else {Kind.UNDO}, closed)
        while self.loop.is_running() and not closed.wait(TICK_SECONDS):  # in short waits, which can be interrupted
            pass

    def abandon(self) -> None:
        if self.loop.is_running():
            self.loop.call_soon_threadsafe(self._cancel)

    async def _see_through(self, flight: Flight) -> Any:
        action = flight.action
        if not action.step.is_replayed:
            await self._wait(flight, State.NEW)
            while pending := await action.advance_async():
                flight.pending = pending
                await self._wait(flight, State.PARKED)
        await self._wait(flight, State.ENDED)
        self._refuse_another_order(flight)
        action.step.timers = self._code.timers_fired - flight.fired
        value = action.finish()
        if self._replay.one_step_a_pass and not self._in(State.BUSY, State.ENDED)[1:]:
            self._replay.start_again_if_due()
        return value

    def _refuse_another_order(self, flight: Flight) -> None:
        """Within one task, another order is a deploy's doing. Between tasks, it is chance."""
        step, last = flight.action.step, self._last_replayed
        if not flight.position or step.kind == Kind.UNDO:
            return
        self._last_replayed = flight
        if last is None or last.task is flight.task or flight.position > (last.position or 0):
            return
        mine: Any = step.recorded
        other: Any = last.action.step.recorded
        was_added_later = other.after < mine.position and other.started_at > mine.finished_at
        if not (was_added_later or step.name in self._replay.records.vouched_for):
            self._replay.hold(
                f"The {step.kind} {step.name!r} came before {other.name!r} in an earlier pass, and now comes after it. "
                f"If a deploy has moved it, say run.renamed({step.name!r}, {step.name!r}). If this is `as_completed`, "
                "give it tasks: it starts coroutines in any order."
            )

    async def _wait(self, flight: Flight, state: State) -> None:
        flight.state, flight.since, flight.turn = state, time.monotonic(), self.loop.create_future()
        self._news.set()
        await flight.turn

    async def _drive(self) -> None:
        scope.set(None)
        while self._flights:
            await self._code.settle()
            self._news.clear()
            rest: float | None = 0
            with suppress(Suspended, Interrupted):
                if self._replay.stopped or self._closing or self._code.has_ended:
                    rest = self._wind_down()
                elif self._flights:
                    with self._replay:
                        rest = await self._move()
            if rest != 0 and self._flights:
                with suppress(TimeoutError):
                    async with asyncio.timeout(rest):
                        await self._news.wait()
        if self._closing:
            self._closing[1].set()

    async def _move(self) -> float | None:
        """Do the one thing that is next. Returns how long to wait for news."""
        recorded = [each for each in self._flights if each.position]
        first = min(recorded, key=lambda each: each.position or 0, default=None)
        if first and self._is_due(first):
            return self._let_go([first])
        if (new := self._in(State.NEW)) and not self._may_yet_be_reached(new):
            await in_a_thread(_prepare, new)  # so that they start in the order of the code
            return self._let_go(new)
        if first or new:
            return TICK_SECONDS
        if ended := self._next_to_end():
            return self._let_go([ended])
        parked = self._in(State.PARKED)
        timers, waited = self._code.timers(), time.monotonic() - self._moved_at
        patience = PATIENCE_SECONDS if all(each.is_a_sleep for each in timers) else TIMER_SECONDS
        if len(parked) < len(self._flights) or (timers and waited < patience):
            return self._poll(parked, None)
        if waited < PATIENCE_SECONDS and self._awaits_the_world():
            return self._poll(parked, TICK_SECONDS)
        pending = [each.pending for each in parked if each.pending]
        if timers:
            raise Permanent(
                f"The run has to wait in {pending[0].step.name!r} beside a sleep or a timeout of asyncio's, which "
                "would start anew in each pass. Use run.sleep(), or the `timeout` of run.wait_for()."
            )
        await in_a_thread(self._replay.prepare_to_suspend, pending)
        if not self._news.is_set():
            self._replay.suspend(pending)
        return 0

    def _poll(self, parked: list[Flight], most: float | None) -> float | None:
        if due := [each for each in parked if each.seconds_to_rest() <= 0]:
            return self._let_go(due, is_a_move=False)
        return min([*map(Flight.seconds_to_rest, parked), *filter(None, [most])], default=None)

    def _is_due(self, flight: Flight) -> bool:
        """Whether all has happened again that came before this recorded step's end, or is not going to."""
        recorded: Any = flight.action.step.recorded
        missing = set()
        if recorded.position > self._replay.latest + 1:
            unreached = (each.position for each in self._replay.records.unreached.values())
            missing = {each for each in unreached if each and each < recorded.position} - self._given_up_on
        lacks_timers = self._code.timers_fired - flight.fired < recorded.timers
        if not (recorded.cancelled or missing or lacks_timers):
            return True
        waited, took = time.monotonic() - self._moved_at, (recorded.finished_at - recorded.started_at).total_seconds()
        if self._code.timers() and (
            recorded.cancelled or waited < took + (PATIENCE_SECONDS if missing else TIMER_SECONDS)
        ):
            return False
        is_at_work = self._in(State.NEW) or self._in(State.BUSY) or self._awaits_the_world()
        if (recorded.cancelled or missing) and is_at_work and waited < PATIENCE_SECONDS:
            return False
        self._given_up_on |= missing
        return True

    def _may_yet_be_reached(self, new: list[Flight]) -> bool:
        """Whether a recorded step that one of these would be taken for is perhaps only late, in another task."""
        records = self._replay.records
        if not (records.unreached and any(records.predecessor_of(each.action.step) for each in new)):
            return False
        return time.monotonic() - self._moved_at < PATIENCE_SECONDS and bool(
            self._code.timers() or self._awaits_the_world()
        )

    def _awaits_the_world(self) -> bool:
        return self._code.awaits_the_world(besides=(each.task for each in self._flights))

    def _next_to_end(self) -> Flight | None:
        """A step that is recording its end, or looking whether its wait is over, may have ended first."""
        busy = self._in(State.BUSY)
        if any(each.action.step.kind not in CALLS for each in busy):
            return None
        ended = [*self._in(State.ENDED), *(each for each in busy if each.action.ended_at)]
        first = min(ended, key=Flight.order, default=None)
        return first if first and first.state is State.ENDED else None

    def _wind_down(self) -> float | None:
        root = self._code.root
        if root and root.done() and not self._closing:
            return None  # `close` is on its way
        may_start = self._closing[0] if self._closing and not self._replay.stopped else set()
        if new := [each for each in self._in(State.NEW) if each.action.step.kind in may_start]:
            return self._let_go(new)
        # A branch beside the one that has raised gets as far as the undo for a step that has had its effect.
        succeeded = [each for each in self._in(State.ENDED) if each.action.has_succeeded()]
        if succeeded and may_start == {Kind.UNDO}:
            return self._let_go([min(succeeded, key=Flight.order)])
        if self._in(State.BUSY) and self._replay.stopped is not INTERRUPTED:
            return None
        if self._closing or self._in(State.BUSY):
            self._cancel()
            return TICK_SECONDS
        if root and not root.cancelling() and root not in [each.task for each in self._flights]:
            root.cancel()  # first, or `asyncio.wait` and its like would go on as if these steps had ended
        else:
            for flight in self._flights:
                if flight.turn and not flight.turn.done():
                    flight.turn.set_exception(Suspended()) if flight.task is root or not root else flight.turn.cancel()
        return 0

    def _close(self, may_start: set[Kind], closed: threading.Event) -> None:
        self._closing = may_start, closed
        if may_start == {Kind.UNDO}:
            self._replay.journal.drop_unsaved_failures()
        self._news.set()
        if not self._flights:
            closed.set()

    def _cancel(self) -> None:
        for task in (self._code.root, *(each.task for each in self._flights)):
            if task:
                task.cancel()

    def _let_go(self, flights: list[Flight], *, is_a_move: bool = True) -> float:
        for flight in flights:
            if flight.turn and not flight.turn.done():
                flight.state = State.BUSY
                flight.turn.set_result(None)
        if is_a_move:
            self._moved()
        return 0

    def _moved(self) -> None:
        self._moved_at = time.monotonic()
        self._news.set()

    def _in(self, *states: State) -> list[Flight]:
        return [each for each in self._flights if each.state in states]


def _prepare(flights: list[Flight]) -> None:
    for flight in flights:
        flight.action.prepare()
