"""Subprocesses on the engine's event loop, whatever loop policy the app has installed."""

import asyncio
import sys
from typing import Any


def lend_child_watcher() -> None:
    """Before Python 3.14, asyncio's loop asks the policy who reaps its children, and uvloop's has no answer."""
    if sys.version_info < (3, 14):
        policy: Any = asyncio.get_event_loop_policy()
        if getattr(policy.get_child_watcher, "__func__", None) is asyncio.AbstractEventLoopPolicy.get_child_watcher:
            policy.get_child_watcher = asyncio.DefaultEventLoopPolicy().get_child_watcher
