"""What the service's own commands share."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import click
from pydantic import ValidationError

from shared.fields import problems_of, spell_problems
from shared.storage import StorageError
from taskflow import BadInput, Refused
from taskflow.cli import command as engine_command


def command(name: str) -> Callable[[Callable[..., Any]], click.Command]:
    """As the engine's, with the service's own errors as one line too. It loads no job."""

    def decorate(function: Callable[..., Any]) -> click.Command:
        @wraps(function)
        def explained(**given: Any) -> Any:
            try:
                return function(**given)
            except ValidationError as error:
                raise BadInput(spell_problems(problems_of(error))) from None
            except StorageError as error:
                raise Refused(str(error)) from None

        return engine_command(name, needs_jobs=False)(explained)

    return decorate
