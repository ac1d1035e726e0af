"""`dramatiq workers.enqueue:job JOB name=value ...` queues one run, prints its id and exits.

Dramatiq has no such verb. It does call a broker-making function in each child before any worker exists,
so this one does the work in one child, and ends them all.
"""

import multiprocessing
import os
import signal
import sys
from typing import NoReturn

from dramatiq.cli import make_argument_parser
from sqlalchemy.exc import DBAPIError

from taskflow import BadInput, Refused
from taskflow.database import cause_of
from taskflow.operations import arguments_from, find_job, flush_publisher
from workers.loading import load


def job() -> NoReturn:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    options = make_argument_parser().parse_args()  # type: ignore[no-untyped-call]
    parent = multiprocessing.parent_process()
    # The parent waits for as long as its last child is booting, so that one has all the time it needs.
    if parent is None or multiprocessing.current_process().name != f"Process-{options.processes}":
        sys.exit(0)
    sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__
    try:
        print(_dispatch(options.modules), flush=True)
        flush_publisher()
    except (Refused, DBAPIError) as error:
        print(f"Error: {cause_of(error)}", file=sys.stderr, flush=True)
        sys.exit(2 if isinstance(error, BadInput) else 1)
    finally:
        os.kill(parent.pid or os.getppid(), signal.SIGTERM)  # or it would report its children's exits as crashes
    sys.exit(0)


def _dispatch(words: list[str]) -> int:
    if not words:
        raise BadInput("Name a job, as in: dramatiq workers.enqueue:job tasks:remind hours=4")
    load()
    named = find_job(words[0])
    typed = {}
    for word in words[1:]:
        name, equals, value = word.partition("=")
        if not equals:
            raise BadInput(f"Write each argument as name=value, not as {word!r}.")
        typed[name] = value
    return named.dispatch(**arguments_from(named, typed))
