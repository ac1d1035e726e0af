"""What C code and leaks do to a process."""

import ctypes
import resource
import time

_leaked = []


def segfault():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ctypes.string_at(0)


def eat(megabytes):
    for _ in range(megabytes // 10):
        _leaked.append(b"x" * 10_000_000)
        time.sleep(0.005)
