"""When the keeper gives a process up, and what that means for its runs. Pure."""

import signal
from dataclasses import dataclass
from typing import NamedTuple

#: The least time that a process gets to interrupt an overdue job by itself.
MIN_GRACE_SECONDS = 3


class Verdict(NamedTuple):
    #: Completes the sentence "The worker ...".
    cause: str
    #: Whether its runs go back at no cost, because none is suspected of anything but passing its timeout.
    blameless: bool


GONE = Verdict("was lost: its process ended", False)
FROZEN = Verdict("was lost: its process was frozen", False)
WEDGED = Verdict("stopped answering, and was killed", True)
OVERDUE = Verdict("was killed, since a job held its GIL past a run's timeout", True)
CANCELLED = Verdict("was killed, since a job held its GIL after a run was cancelled", True)
LEFT = Verdict("shut down before the job had finished", True)


@dataclass(frozen=True)
class Signs:
    """All in seconds."""

    #: Since the process last said anything. A job that holds the GIL silences it.
    silent: float = 0
    #: Since a signal or a debugger stopped it.
    stopped: float = 0
    #: Since the first timeout among its attempts, which is negative before then. None if it has none.
    overdue: float | None = None
    #: Whether a cancelled run has been waiting for a lease to be interrupted.
    ignores_a_cancel: bool = False


def judge(signs: Signs, lease: float) -> Verdict | None:
    """Silence alone is no fault while a job has time left, however long it lasts."""
    grace = max(lease / 3, MIN_GRACE_SECONDS)
    if signs.stopped > lease:
        return FROZEN
    if signs.silent <= grace or signs.stopped:
        return None
    if signs.overdue is None:
        return WEDGED if signs.silent > lease + grace else None
    if signs.overdue > grace:
        return OVERDUE
    return CANCELLED if signs.ignores_a_cancel else None


def of_exit(code: int) -> Verdict:
    return Verdict(f"was lost: its process {how_it_ended(code)}", False)


def how_it_ended(code: int) -> str:
    """`code` is negative for a signal, as in `subprocess`."""
    if code >= 0:
        return f"exited with code {code}"
    hint = ", as it is when memory runs out" if -code == signal.SIGKILL else ""
    return f"was ended by signal {-code} ({signal.strsignal(-code)}){hint}"
