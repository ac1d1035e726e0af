"""The one executor: whoever claimed a run, this calls its job and settles how that ended.

It is a generator, which yields each task that the job must wait for. So a runner may hold a thread meanwhile, or not.
"""

import traceback
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import replace
from itertools import dropwhile
from pathlib import Path
from typing import Any, TypeVar

from taskflow.base.calling import Invocation
from taskflow.base.errors import Interrupted, Permanent, Postpone, Skip, Suspended
from taskflow.base.masking import masked
from taskflow.base.seams import Seam
from taskflow.base.tasks import Task
from taskflow.hosting import current_host
from taskflow.hosting.keys import Undecryptable, unseal
from taskflow.hosting.logs import log_context
from taskflow.hosting.under_test import OF_A_TEST
from taskflow.jobs.arguments import BadArguments, Signature
from taskflow.jobs.attempt import Attempt
from taskflow.jobs.batching import ItemSignature
from taskflow.jobs.contexts import host_context
from taskflow.jobs.streams import captured
from taskflow.jobs.tracing import trace_attempt
from taskflow.jobs.unreadable import wait_if_unreadable
from taskflow.jobs.values.codec import Unstorable
from taskflow.jobs.workflow.exceptions import leading_to
from taskflow.ledger.claims import SILENT, Claim, Ending, Outcome, cut_short
from taskflow.ledger.run_keys import keys_in
from taskflow.ledger.tables import Cause

F = TypeVar("F")
MAX_TRACEBACK = 32_000
_PACKAGE = f"{Path(__file__).parents[1]}/"
_AROUND_A_STEP = (f"{_PACKAGE}jobs/workflow/", f"{_PACKAGE}base/calling.py", f"{_PACKAGE}base/tasks.py")
_DONE = Outcome(Ending.DONE, report=SILENT)
_NO_MEMORY = Outcome(Ending.FAILED, "MemoryError", cause=Cause.MEMORY, suspect=True)

#: What a run's entry wants done before its job. Its conditions raise `Skip`.
entry_preparation: Seam[Callable[[Attempt], None]] = Seam()


def naming_errors_in_full(function: F) -> F:
    """Marks a job whose failures have their class's whole path as their reason, for whoever must import it again."""
    function.names_errors_in_full = True  # type: ignore[attr-defined]
    return function


def class_path(error: BaseException) -> str:
    return f"{type(error).__module__}.{type(error).__qualname__}"


def execute(attempt: Attempt, signature: Signature, function: Callable[..., Any]) -> Iterator[Task]:
    """Settle the attempt's outcome. A failure is raised on, so that Dramatiq middleware sees it."""
    claim = attempt.claim
    attempt.may_return, attempt.function = signature.may_return, signature.innermost
    attempt.is_a_batch = isinstance(signature, ItemSignature)
    with trace_attempt(attempt):
        try:
            ids = log_context(run_id=claim.run_id, request_id=claim.request_id)
            with ids, host_context(), captured(attempt.output):
                outcome = yield from attempt.perform(_call_job(attempt, signature, function))
        except BaseException as error:
            try:
                outcome = _outcome_of(_as_the_job_raised_it(error), attempt)
            except MemoryError:
                traceback.clear_frames(error.__traceback__)
                outcome = _NO_MEMORY
            if attempt.workflow and attempt.workflow.fails_for_good:
                outcome = replace(outcome, ending=Ending.PERMANENT)
            if attempt.stored and outcome.traceback:
                attempt.output.write(f"The run had completed when this was raised:\n{outcome.traceback}")
            attempt.end(outcome)
            if outcome.traceback:
                raise
        else:
            attempt.end(outcome)


def _call_job(attempt: Attempt, signature: Signature, function: Callable[..., Any]) -> Generator[Task, None, Outcome]:
    try:
        arguments = _arguments(attempt.claim, signature)
    except (Undecryptable, BadArguments) as error:
        if not attempt.claim.members and (waiting := wait_if_unreadable(attempt, signature.shape, error)):
            return waiting
        raise  # a batch is split, until that run is alone
    if attempt.claim.request_id == OF_A_TEST and not current_host().under_test:
        raise Skip("A test dispatched this run, so only a test may execute it.")
    entry_preparation.call(attempt)
    try:
        value = yield from _invoke(attempt, signature, function, arguments)
    except BaseException as error:
        if not (outcome := attempt.workflow and attempt.workflow.end(_as_the_job_raised_it(error))):
            raise
    else:
        if isinstance(signature, ItemSignature):
            return _batch_done_with(value, attempt, signature)
        outcome = (attempt.workflow and attempt.workflow.end(None)) or _done_with(value, signature)
    if outcome.ending is not Ending.DONE and (outcome.cause or outcome.ending is not Ending.SUSPENDED):
        raise Suspended(outcome)  # it was cut short, so it is no fault of the job's if it has not committed
    return outcome


def _arguments(claim: Claim, signature: Signature) -> dict[str, Any]:
    if not isinstance(signature, ItemSignature):
        return signature.load(unseal(claim.arguments))
    return {signature.parameter: [signature.load(unseal(each.arguments))[signature.parameter] for each in claim.batch]}


def _invoke(
    attempt: Attempt, signature: Signature, function: Callable[..., Any], arguments: Mapping[str, Any]
) -> Generator[Task, None, Any]:
    try:
        with Invocation(function) as invocation:
            task = invocation.begin((), arguments)
            while task:
                with attempt.stopped_by(task.cancel):
                    yield task
                task = invocation.go_on()
    except TypeError as error:
        signature.blame_its_decorator(function, error)
        raise
    return invocation.value


def _as_the_job_raised_it(error: BaseException) -> BaseException:
    """Python wraps a StopIteration that leaves one of these generators."""
    if type(error) is not RuntimeError or not isinstance(error.__cause__, StopIteration):
        return error
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__))
    is_ours = str(error).startswith("generator") and all(each.startswith(_PACKAGE) for each in files)
    return error.__cause__ if is_ours else error


def _done_with(value: object, signature: Signature) -> Outcome:
    """The job has succeeded, whatever it returned."""
    try:
        return _DONE if value is None else Outcome(Ending.DONE, result=signature.result.dump(value, exactly=False))
    except Unstorable as error:
        return Outcome(Ending.DONE, "Its result was not kept", f"It {error}.", cause=Cause.NO_RESULT)


def _batch_done_with(value: object, attempt: Attempt, signature: Signature) -> Outcome:
    """Even a return that cannot be used is no reason to split it, and to have its effects again."""
    size = len(attempt.claim.batch)
    if value is None:
        return _DONE
    if isinstance(value, list | tuple) and len(value) == size:
        each = [_of_an_item(it, attempt) if isinstance(it, Exception) else _done_with(it, signature) for it in value]
    else:
        what = f"{len(value):,} results" if isinstance(value, list | tuple) else f"a {type(value).__name__}"
        reason = f"Its function returned {what} for a batch of {size:,}. It must return one for each item, or None."
        each = [Outcome(Ending.PERMANENT, reason)] * size
    return replace(_DONE, of_each=tuple(each)) if size > 1 else each[0]


def _of_an_item(error: Exception, attempt: Attempt) -> Outcome:
    """It may quote the other items, whose secrets this run's page would not know."""
    outcome, secrets = _outcome_of(error, attempt), attempt.secrets()
    return (
        replace(outcome, error=masked(outcome.error, secrets), traceback=masked(outcome.traceback, secrets))
        if secrets
        else outcome
    )


def _postponed(error: Postpone, attempt: Attempt) -> Outcome:
    outcome = Outcome(Ending.HANDED_BACK, f"Postponed: {_reason(error, attempt)}", delay=error.seconds)
    if (limit := error.limit) is None:
        return outcome
    its_keys = (key for name, key in keys_in(attempt.claim.keys).limits if name == limit.name and limit.key)
    return replace(outcome, postpones=(limit.name, max(its_keys, default="")))


def _outcome_of(error: BaseException, attempt: Attempt) -> Outcome:
    match error:
        case Skip():
            return Outcome(Ending.SKIPPED, _reason(error, attempt) or "The job skipped itself.")
        case Postpone():
            return _postponed(error, attempt)
        case Undecryptable():
            return Outcome(Ending.PERMANENT, str(error))
        case Suspended(args=[Outcome() as outcome]):
            return outcome
        case Interrupted():
            return cut_short(attempt.claim, "The attempt was interrupted.")
        case SystemExit(code=0 | None):
            return _DONE
    report = traceback.TracebackException.from_exception(error)
    # The executor's own frames are the same in every traceback, and so are those between a job and its step.
    frames = dropwhile(lambda frame: frame.filename.startswith(_PACKAGE), report.stack)
    report.stack[:] = [frame for frame in frames if not frame.filename.startswith(_AROUND_A_STEP)]
    ending = Ending.PERMANENT if isinstance(error, Permanent) else Ending.FAILED
    in_full = getattr(attempt.function, "names_errors_in_full", None) is True
    name = class_path(error) if in_full else type(error).__name__
    outcome = Outcome(ending, name, str(report), "".join(report.format())[-MAX_TRACEBACK:])
    return replace(outcome, cause=Cause.MEMORY, suspect=True) if _ran_out_of_memory(error) else outcome


def _ran_out_of_memory(error: BaseException, depth: int = 10) -> bool:
    if isinstance(error, MemoryError):
        return True
    return depth > 0 and any(_ran_out_of_memory(each, depth - 1) for each in leading_to(error))


def _reason(error: BaseException, attempt: Attempt) -> str:
    """It is stored and logged in clear, so it is masked first."""
    # As in a traceback, which survives a `__str__` that raises.
    text = str(traceback.TracebackException(type(error), error, None, compact=True))
    return str(masked(text, attempt.secrets()))
