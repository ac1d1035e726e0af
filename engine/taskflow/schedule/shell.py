"""Running an entry's shell command. It ends with its shell, and an attempt that is cut short ends all of it."""

import fcntl
import os
import signal
import struct
import subprocess
import sys
import termios
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import IO
from weakref import WeakSet

from taskflow.base.descriptors import readable

GRACE_SECONDS = 2

# The worker holds the other end of standard input, which closes even if it is killed. The watcher
# then ends the process group, since the run is about to start again elsewhere.
_WRAPPER = """
exec 3<&0 </dev/null
(read _ <&3; kill -KILL 0) >/dev/null 2>&1 &
/bin/sh -c "$1" 3<&-
code=$?
{ kill $!; wait; } 2>/dev/null
exit $code
"""
_DISCARDER = "exec 3<&0; cat <&3 &"

#: This process's ends of the pipes to its commands.
_pipes: WeakSet[IO[bytes]] = WeakSet()
#: No fork may come between the making of a pipe and its entry in `_pipes`.
_starting = threading.Lock()


def _close_inherited_pipes() -> None:
    """A child that another job forks would hold them open, and so hide the worker's death from the watcher."""
    _starting.release()
    for pipe in list(_pipes):
        pipe.close()


os.register_at_fork(before=_starting.acquire, after_in_parent=_starting.release, after_in_child=_close_inherited_pipes)


class CommandFailed(Exception):
    pass


def run_shell(command: str, variables: Mapping[str, str]) -> None:
    """Print what the command prints, and raise unless it exits 0."""
    with _start(command, variables) as process:
        try:
            _relay_output(process)
        except BaseException:
            _end_group(process)
            raise
    if process.returncode:
        raise CommandFailed(f"The command exited with code {process.returncode}.")


def _start(command: str, variables: Mapping[str, str]) -> subprocess.Popen[bytes]:
    with _starting:
        process = subprocess.Popen(
            ["/bin/sh", "-c", _WRAPPER, "sh", command],
            bufsize=0,  # a buffer has a lock, which a forked child could not take to close it
            env={**os.environ, **variables},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        _pipes.update(filter(None, (process.stdin, process.stdout)))
    return process


def _relay_output(process: subprocess.Popen[bytes]) -> None:
    """Never waits for long, because an interruption reaches a thread only between system calls."""
    assert process.stdout is not None
    while process.poll() is None:
        if _readable(process.stdout, 0.1) and not _relay(process.stdout, 65536):
            time.sleep(0.005)  # the output is closed, and the shell is about to end
    # All that the shell wrote is in the pipe by now. A child in the background might never stop adding to it.
    [left] = struct.unpack("i", fcntl.ioctl(process.stdout, termios.FIONREAD, bytes(4)))
    while left > 0:
        left -= _relay(process.stdout, left)
    if not _readable(process.stdout, 0) or process.stdout.read(1):
        _discard_the_rest(process.stdout)


def _readable(pipe: IO[bytes], seconds: float) -> bool:
    return bool(readable([pipe.fileno()], seconds))


def _relay(pipe: IO[bytes], most: int) -> int:
    if data := pipe.read(most):
        sys.stdout.buffer.write(data)
    return len(data)


def _discard_the_rest(pipe: IO[bytes]) -> None:
    """With no reader, a child in the background would die of SIGPIPE at its next line. This one ends with it."""
    nowhere = subprocess.DEVNULL
    subprocess.run(["/bin/sh", "-c", _DISCARDER], stdin=pipe, stdout=nowhere, stderr=nowhere, start_new_session=True)


def _end_group(process: subprocess.Popen[bytes]) -> None:
    with suppress(ProcessLookupError, PermissionError):  # the group is empty
        os.killpg(process.pid, signal.SIGTERM)
        deadline = time.monotonic() + GRACE_SECONDS
        while time.monotonic() < deadline:
            process.poll()
            os.killpg(process.pid, 0)
            time.sleep(0.05)
        os.killpg(process.pid, signal.SIGKILL)
