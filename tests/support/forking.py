"""Starting Python and TaskFlow's commands from a process that has the libraries, which are most of a start's cost.

The result is an ordinary child of this process, which runs the installed script and imports the service or app itself.
TaskFlow's commands find the engine imported too. Python does not, so that a test can watch what importing it does.
What such a command starts in turn, and every other program, starts cold. `pytest --cold-starts` turns this off.
"""

import ctypes
import json
import os
import socket
import subprocess
import sys
import threading
from pathlib import Path

BIN = Path(sys.executable).parent
COMMANDS = ("taskflow", "dramatiq", "periodiq")
PYTHONS = ([sys.executable, "-c"], [sys.executable, "-m"])
#: A command that has its own value for one of these starts cold, since they are read before the fork.
READ_EARLY = ("PYTHON", "LANG", "LC_", "LD_", "OTEL_", "PSYCOPG_", "PYDANTIC_", "dramatiq_")
_PR_SET_CHILD_SUBREAPER = 36


class ForkServer:
    """It starts when it is first needed."""

    flags = ()

    def __init__(self, env):
        self._env, self._lock, self._folder, self._process = env, threading.Lock(), Path.cwd(), None

    def _start(self):
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._socket.settimeout(120)
        with theirs:
            command = [sys.executable, "-P", Path(__file__).with_name("fork_server.py"), *self.flags]
            streams = {"stdin": theirs, "stdout": subprocess.DEVNULL}
            self._process = subprocess.Popen(command, env=self._env, cwd=self._folder, **streams)

    def suits(self, command, env):
        installed = command[0] in COMMANDS and env["PATH"].startswith(f"{BIN}{os.pathsep}")
        early = [name for name in env | self._env if name.startswith(READ_EARLY) and name != "PYTHONPATH"]
        return (installed or command[:2] in PYTHONS) and all(env.get(name) == self._env.get(name) for name in early)

    def fork(self, command, env, streams, own_group):
        """The server forks twice and the middle process exits, which leaves the other to this one to wait on."""
        os.umask(umask := os.umask(0o022))
        request = {"argv": [str(BIN / command[0]), *command[1:]], "env": env, "cwd": str(Path.cwd()), "umask": umask}
        with self._lock:
            if not self._process:
                self._start()
            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
            try:
                socket.send_fds(self._socket, [json.dumps(request | {"own_group": own_group}).encode()], streams)
                pid = int(self._socket.recv(32))
                assert self._socket.recv(32) == b"adopted"
            finally:
                ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)
        return pid

    def close(self):
        if self._process:
            self._process.kill()
            self._process.wait()
            self._socket.close()


class EngineForkServer(ForkServer):
    """For commands whose PYTHONPATH has only these folders, since any other may hold another release."""

    flags = ("--engine",)

    def __init__(self, env, folders):
        super().__init__(env)
        self._folders = set(map(str, folders))

    def suits(self, command, env):
        ours = self._folders.issuperset(env.get("PYTHONPATH", "").split(os.pathsep))
        return command[0] in COMMANDS and ours and super().suits(command, env)


class Popen(subprocess.Popen):
    """It must be given `env`, and all three streams."""

    servers = ()

    def _execute_child(self, command, *others):
        env, pipes, process_group = others[5], others[9:15], others[-1]
        if not (server := next((each for each in self.servers if each.suits(command, env)), None)):
            return super()._execute_child(command, *others)
        self.pid = server.fork(command, env, [pipes[0], pipes[3], pipes[5]], own_group=process_group == 0)
        self._child_created = True
        return self._close_pipe_fds(*pipes)
