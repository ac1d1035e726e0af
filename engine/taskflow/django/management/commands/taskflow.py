"""`manage.py taskflow`, which runs any of the engine's commands."""

import argparse
import os
import sys
from contextlib import redirect_stderr, redirect_stdout
from typing import Any

from django.core.management.base import BaseCommand, CommandError, CommandParser

from taskflow.cli.base import TASKFLOW
from taskflow.cli.main import main
from taskflow.hosting import current_host

_DAEMONS = ("queue:work", "schedule:work")
#: Those of Django's options that `manage.py` has acted on before it gets here.
_DJANGOS = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
_DJANGOS.add_argument("--settings")
_DJANGOS.add_argument("--pythonpath")


class Command(BaseCommand):
    help = "Run one of TaskFlow's commands. Without one, it lists them."
    requires_system_checks = ()

    def run_from_argv(self, argv: list[str]) -> None:
        words = _DJANGOS.parse_known_args(argv[2:])[1]
        if _is_a_daemon(words):  # its processes must be forked before the project is loaded
            installed = (sys.prefix, sys.base_prefix)
            own = [os.path.abspath(each) for each in sys.path if not each.startswith(installed)]  # noqa: PTH100
            os.execve(TASKFLOW[0], [*TASKFLOW, *words], os.environ | {"PYTHONPATH": os.pathsep.join(own)})
        main(words)

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("args", nargs=argparse.REMAINDER)

    def handle(self, *words: str, **_: Any) -> None:
        """For `call_command`."""
        if _is_a_daemon(list(words)):
            instead = "use `ledger.work()`" if current_host().under_test else "run `manage.py taskflow` for it"
            raise CommandError(f"{words[0]} needs a process of its own, so {instead}.")
        try:
            with redirect_stdout(self.stdout._out), redirect_stderr(self.stderr._out):
                main(list(words))
        except SystemExit as ending:
            if ending.code:
                raise CommandError(f"taskflow {' '.join(words[:1])} failed.", returncode=int(ending.code)) from None


def _is_a_daemon(words: list[str]) -> bool:
    return bool(words) and words[0].lower() in _DAEMONS
