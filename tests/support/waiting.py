import socket
import time

import psutil


def wait_for(condition, *, seconds=60, what=None):
    """Return the condition's first true value. The limit is generous: it only bounds a failing test."""
    began = time.monotonic()
    while not (value := condition()):
        if (waited := time.monotonic() - began) > seconds:
            raise AssertionError(f"Still not so after {seconds} s: {what or condition.__code__}")
        time.sleep(min(0.05 + waited / 20, 0.25))  # asking takes processor time from what it waits for
    return value


def port_answers(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


_reserved = []


def free_port():
    """A port that stays ours while its server is down: it is bound here, though nothing listens."""
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    _reserved.append(holder)
    return holder.getsockname()[1]


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def children_with(word, pid):
    """The living children of that process whose command has this word."""
    return [each for each in psutil.Process(pid).children() if word in _command_of(each)]


def _command_of(process):
    try:
        return process.cmdline()
    except psutil.NoSuchProcess:
        return []
