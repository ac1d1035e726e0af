"""Keeping real threads in TaskFlow's own processes, although the app that they load asks gevent or eventlet to patch.

A lease, a timeout and a shutdown each need a thread that runs whatever a job does. To patch only sockets and sleep
would not do either: a green socket belongs to one thread, and pools hand theirs to any.
"""

import sys
from collections.abc import Callable, Sequence
from functools import cache, partial
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from taskflow.base.errors import BadInput, Interrupted


def _disarm(prefix: str, module: ModuleType) -> None:
    for name in [each for each in vars(module) if each.startswith(prefix)]:
        setattr(module, name, lambda *_arguments, **_options: False)


def _let_interruptions_through(module: Any) -> None:
    """Or one that lands in a greenlet of the job's would end only that greenlet."""
    module.Hub.SYSTEM_ERROR += (Interrupted,)
    module.Hub.NOT_ERROR += (Interrupted,)


# gevent's `DoNotPatch` would serve gevent alone, and leaves a mark by which Dramatiq takes the process for patched.
_CHANGES: dict[str, Callable[[ModuleType], None]] = {
    "gevent.monkey": partial(_disarm, "patch_"),
    "gevent.hub": _let_interruptions_through,
    "eventlet.patcher": partial(_disarm, "monkey_patch"),
    "psycogreen.gevent": partial(_disarm, "patch_"),
    "psycogreen.eventlet": partial(_disarm, "patch_"),
}


class _Finder:
    """Changes each of those modules as it is imported, since to import them here would slow every start."""

    def find_spec(self, name: str, path: Sequence[str] | None, _target: object = None) -> ModuleSpec | None:
        if name not in _CHANGES or not (spec := PathFinder.find_spec(name, path)):
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_and_change(module: ModuleType) -> None:
            execute(module)
            _CHANGES[name](module)

        loader.exec_module = execute_and_change
        return spec


@cache
def keep_real_threads() -> None:
    """From now on, a call to patch the process does nothing. One that is patched already stays as it is."""
    if patched_by():
        return
    for name in _CHANGES.keys() & sys.modules.keys():
        _CHANGES[name](sys.modules[name])
    if eventlet := sys.modules.get("eventlet"):  # it has its own name for the function
        _disarm("monkey_patch", eventlet)
    sys.meta_path.insert(0, _Finder())


def patched_by() -> str | None:
    """The library that has put greenlets in the place of this process's threads."""
    if (monkey := sys.modules.get("gevent.monkey")) and monkey.is_module_patched("threading"):
        return "gevent"
    if (patcher := sys.modules.get("eventlet.patcher")) and patcher.is_monkey_patched("thread"):
        return "eventlet"
    return None


def require_real_threads() -> None:
    if library := patched_by():
        raise BadInput(
            f"{library} has patched this process before TaskFlow could start, and a worker or a beat needs real "
            "threads. Start it with `taskflow queue:work` or `taskflow schedule:work`, which load the app unpatched."
        )
