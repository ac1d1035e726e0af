"""Jobs among gevent's greenlets: their own, or those of a patched web server or test that runs them in the caller."""

import asyncio
import sys
from collections.abc import Callable
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

from dramatiq.threading import raise_thread_exception

from taskflow.base.errors import Interrupted
from taskflow.base.real_threads import patched_by


def interrupter() -> Callable[[int, Callable[[], bool]], object]:
    """A function that raises `Interrupted` in the caller's thread, or in the greenlet that stands in for one.

    It is given that thread's id, and a way to ask whether the job is still running.
    """
    if patched_by() != "gevent":
        return _interrupt_thread
    gevent = sys.modules["gevent"]
    job, hub = gevent.getcurrent(), gevent.get_hub()
    # Only the hub may switch to it, and the job may have returned by the hub's next turn.
    return lambda _thread, is_running: hub.loop.run_callback(lambda: is_running() and job.throw(Interrupted))


def _interrupt_thread(thread: int, _is_running: Callable[[], bool]) -> None:
    raise_thread_exception(thread, Interrupted)  # type: ignore[no-untyped-call]


def drop_greenlets() -> None:
    """For a worker's thread whose job was interrupted. Those that it left would go on inside the thread's next job."""
    if gevent := sys.modules.get("gevent"):
        gevent.get_hub().destroy(destroy_loop=True)


@cache
def keep_loops_to_their_greenlets() -> None:
    """asyncio notes the running loop for a real thread, so every greenlet would take itself for a task of that loop."""
    if patched_by() != "gevent":
        return
    hub, greenlet = sys.modules["gevent"].get_hub(), sys.modules["greenlet"]
    loops: WeakKeyDictionary[object, asyncio.AbstractEventLoop] = WeakKeyDictionary()

    def on_switch(event: str, pair: tuple[Any, Any]) -> None:
        origin, target = pair
        if target is hub and (loop := asyncio._get_running_loop()):
            loops[origin] = loop
            asyncio._set_running_loop(None)
        elif origin is hub and target in loops:
            asyncio._set_running_loop(loops.pop(target))
        if earlier:
            earlier(event, pair)

    earlier = greenlet.settrace(on_switch)
