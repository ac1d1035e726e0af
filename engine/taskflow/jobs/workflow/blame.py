"""What becomes of a recorded failure when the job then raises because of it."""

import dis
import traceback
from collections.abc import Iterator

from taskflow.base.errors import Postpone, Skip
from taskflow.jobs.workflow.exceptions import MAX_NESTING, leading_to
from taskflow.jobs.workflow.replay import Replay
from taskflow.jobs.workflow.step import Step


def blame(replay: Replay, error: Exception) -> bool:
    """Returns whether the run fails for good, since each further try would only replay that failure."""
    by_failure = {id(step.failure): step for step in replay.reached.values() if step.failure is not None}
    causes = list(_steps_behind(error, by_failure, MAX_NESTING))
    if isinstance(error, Skip) or not causes or not all(step.has_ended for step, _ in causes):
        return False
    is_postponed = isinstance(error, Postpone)
    if again := [step for step, _ in causes if _is_the_last(replay, step) and (is_postponed or not step.has_tries)]:
        reopened = {"finished_at": None, "position": None, "value": None} | ({"failures": 0} if is_postponed else {})
        replay.journal.change(([step.key for step in again], reopened))
        return False
    if is_postponed:
        replay.hold(
            f"It postpones itself for the failure of {causes[0][0].name!r}, which stands, since other steps have come "
            "after it. To call a step again later, give it tries of its own, or raise Postpone inside it."
        )
    if blamed := [step.key for step, on_purpose in causes if on_purpose]:
        replay.journal.change((blamed, {"to_blame": True}))
    return bool(blamed)


def _steps_behind(
    error: BaseException, by_failure: dict[int, Step], depth: int, on_purpose: bool = True
) -> Iterator[tuple[Step, bool]]:
    """Each with whether the workflow meant to pass its failure on, and did not merely break while handling it."""
    if step := by_failure.get(id(error)):
        yield step, on_purpose
        return
    for earlier in leading_to(error) if depth else ():
        meant = earlier is not error.__context__ or earlier is error.__cause__ or _raised_by_handler(error, earlier)
        yield from _steps_behind(earlier, by_failure, depth - 1, on_purpose and meant)


def _raised_by_handler(error: BaseException, handled: BaseException) -> bool:
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    if last is None or dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] != "RAISE_VARARGS":
        return False
    return any(frame is last.tb_frame for frame, _ in traceback.walk_tb(handled.__traceback__))


def _is_the_last(replay: Replay, step: Step) -> bool:
    """Whether nothing is recorded that may have come of its failure."""
    position = step.position or (step.recorded.position if step.recorded else None) or 0
    afters = [each.after for each in replay.reached.values() if each.recorded and each is not step]
    afters += [each.after for each in replay.records.unreached.values()]
    return bool(max(afters, default=0) < position)
