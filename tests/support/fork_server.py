"""The other half of `forking.py`. Its standard input is the socket that requests come by."""

import gc
import importlib
import io
import json
import os
import runpy
import socket
import sys
import time
import types
from functools import cache
from pathlib import Path

#: None of TaskFlow's own, and none that reads the working folder or a setting as it loads, as gunicorn does.
LIBRARIES = """
    alembic.command apiflask argon2 click cryptography.fernet dotenv dramatiq.cli email_validator flask jinja2 jwt
    pendulum psutil psycopg pydantic.main pydantic.fields pydantic.type_adapter pydantic.types redis rich.table smtplib
    sqlalchemy.dialects.postgresql sqlalchemy.dialects.sqlite sqlalchemy.orm sqlite3 urllib.request xlsxwriter
    alembic.config cronsim cryptography.hazmat.primitives.ciphers.aead email.policy encodings.idna gzip
"""


def import_engine():
    """Importing it reads no setting, and it is made to be forked. It is half of what a command's start still costs."""
    importlib.import_module("taskflow.cli.main")
    locating = sys.modules["taskflow.hosting.locating"]
    locating._installed = cache(locating._installed)
    locating._installed()


def serve(requests):
    """Returns in each new process, with its request and its three streams."""
    while True:
        message, streams, *_ = socket.recv_fds(requests, 1 << 20, 3)
        if not message:
            sys.exit()
        if not (middle := os.fork()):
            return leave_to_the_caller(requests, json.loads(message)), streams
        os.waitpid(middle, 0)
        for each in streams:
            os.close(each)
        requests.send(b"adopted")


def leave_to_the_caller(requests, request):
    middle = os.getpid()
    if pid := os.fork():
        if request["own_group"]:
            os.setpgid(pid, pid)
        requests.send(b"%d" % pid)
        os._exit(0)
    while os.getppid() == middle:
        time.sleep(0.001)
    return request


def become(request, streams):
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    # The old objects remember what kind of file they were on.
    for number, name in ((1, "stdout"), (2, "stderr")):
        old, file = getattr(sys, name), io.FileIO(number, "w", closefd=False)
        new = io.TextIOWrapper(file, old.encoding, old.errors, write_through=True)
        setattr(sys, name, new)
        setattr(sys, f"__{name}__", new)
    sys.path[: len(folders_of(os.environ))] = folders_of(request["env"])
    os.environ.clear()
    os.environ.update(request["env"])
    time.tzset()
    os.chdir(request["cwd"])
    os.umask(request["umask"])
    importlib.invalidate_caches()
    execute(*request["argv"])


def folders_of(env):
    return list(dict.fromkeys(filter(None, env.get("PYTHONPATH", "").split(os.pathsep))))


def execute(program, *words):
    sys.path.insert(0, str(Path.cwd() if program == sys.executable else Path(program).parent))
    if program != sys.executable:
        sys.argv = [program, *words]
        runpy.run_path(program, run_name="__main__")
    elif words[0] == "-m":
        sys.argv = list(words[1:])
        runpy.run_module(words[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = ["-c", *words[2:]]
        sys.modules["__main__"] = main = types.ModuleType("__main__")
        exec(words[1], vars(main))


if __name__ == "__main__":
    for name in LIBRARIES.split():
        importlib.import_module(name)
    if "--engine" in sys.argv:
        import_engine()
    gc.collect()
    gc.freeze()
    with socket.socket(fileno=os.dup(0)) as connection:
        order = serve(connection)
    become(*order)
