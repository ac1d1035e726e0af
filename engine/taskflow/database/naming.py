"""What PostgreSQL calls a process's connections. By that name, the transactions of a frozen worker are found."""

import os
import secrets

from taskflow.hosting.current import is_kept

#: PostgreSQL cuts a longer one.
_LENGTH = 63
# Process ids repeat across containers.
_LAUNCH = secrets.token_hex(6)
_name = f"taskflow {os.getpid()} {_LAUNCH}"
_hands_down = False


def hand_down_the_name() -> None:
    """For a worker. The names of its forks begin with its own, so their locks are freed with it."""
    global _hands_down
    _hands_down = True


def connection_name() -> str:
    return _name


def name_for_the_host(its_own: str | None) -> str | None:
    """In a worker, whose jobs take locks through the app's connections too. None if it needs no other."""
    if not is_kept() or is_of(its_own or "", _name):
        return None
    return f"{_name} {its_own or ''}".strip()[:_LENGTH]


def is_of(name: str, process: str) -> bool:
    """Whether it is a connection of the process with that name: its own, its app's, its keeper's or a child's."""
    return f"{name} ".startswith(f"{process} ")


def _after_fork() -> None:
    global _name
    of_a_worker = f"{_name} {os.getpid()}"
    _name = of_a_worker if _hands_down and len(of_a_worker) <= _LENGTH else f"taskflow {os.getpid()} {_LAUNCH}"


os.register_at_fork(after_in_child=_after_fork)
