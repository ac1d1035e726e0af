"""Loading the jobs and the schedule, the same way in every process."""

import importlib
import logging
import sys
import traceback
from pathlib import Path

import dramatiq

from taskflow.base.errors import BadInput, Refused
from taskflow.base.real_threads import keep_real_threads, require_real_threads
from taskflow.base.resources import allow_open_files, provide_temporary_folder
from taskflow.hosting import current_host, settings
from taskflow.hosting.current import adopt_named, adopted_host, keep_host, per_host
from taskflow.hosting.locating import load_env_files
from taskflow.hosting.logs import configure_logging, enable_loggers
from taskflow.jobs.broker import broker
from taskflow.jobs.definition import known_jobs
from taskflow.schedule import schedule


@per_host
def load() -> None:
    """Import the engine's own jobs and entries, then the host's, and check the whole schedule."""
    try:
        _load()
    except Refused as error:
        # A module that failed midway has left its jobs behind, so a second import only finds them defined twice.
        first = _failures().setdefault("first", error)
        if first is error:
            raise
        raise first.with_traceback(None) from first.__cause__


@per_host
def _failures() -> dict[str, Refused]:
    return {}


def _load() -> None:
    host = current_host()
    modules = [*host.modules, *settings().modules]
    try:
        with host.context():
            importlib.import_module("taskflow.schedule.built_in.entry_jobs")
            importlib.import_module("taskflow.schedule.built_in.entries")
            host.load()
            for name in modules:
                importlib.import_module(name)
    except Refused:
        raise
    except Exception as error:
        raise BadInput(_explain(error, modules)) from error
    enable_loggers()
    for job in known_jobs().values():
        job.signature.check()
    schedule.entries()
    schedule.close()


def enter_process(app: str | None = None) -> None:
    """For the processes that are TaskFlow's own: a command, a worker or a beat."""
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    keep_real_threads()
    if not adopted_host():
        load_env_files(app)
    allow_open_files()
    provide_temporary_folder()
    dramatiq.set_broker(broker)


def load_daemon(app: str | None) -> None:
    """For the processes that `dramatiq` and `periodiq` start, which would answer an error with a traceback."""
    # Their launcher's own handler goes.
    logging.root.handlers[:] = [each for each in logging.root.handlers if type(each) is not logging.StreamHandler]
    try:
        enter_process(app)
        require_real_threads()
        if app:
            adopt_named(app)
        keep_host()
        configure_logging()
        load()
    except Refused as error:
        print(f"Error: {error}", file=sys.__stderr__, flush=True)
        raise SystemExit(2) from None
    current_host().folder = Path.cwd()
    current_host().prepare_daemon()


def _explain(error: Exception, modules: list[str]) -> str:
    if isinstance(error, ModuleNotFoundError) and any(f"{name}.".startswith(f"{error.name}.") for name in modules):
        source = settings().variable("modules") if settings().modules else "`modules`"
        return f"{source} names {error.name}, which cannot be imported. Give a module's name, not its path."
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
    place = f" at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
    return f"The jobs could not be loaded: {type(error).__name__}{place}: {error}"
