"""Writing a new job."""

import keyword
import re
from pathlib import Path
from typing import cast

import click

import workers.jobs
from cli.base import command
from taskflow import BadInput, Refused, load
from taskflow.operations import known_jobs
from workers.host import USER_PACKAGE

_TEMPLATE = '''from taskflow import job


@job("{name}")
def {function}(message: str = "Hello") -> None:
    """Say in one line what this job does."""
    print(message)
'''


@command("make:job")
@click.argument("name")
def make_job(name: str) -> None:
    """Write a new job, such as reports:build, where every process finds it."""
    load()
    name = name.strip()
    if not re.fullmatch(r"[A-Za-z][\w:.-]{0,99}", name, re.ASCII):
        raise BadInput("A job's name starts with a letter, and has letters, digits and :._- only, as in reports:build.")
    root = click.get_current_context().find_root()
    if name.lower() in map(str.lower, [*known_jobs(), *cast(click.Group, root.command).list_commands(root)]):
        raise Refused(f"A job or command named {name} exists already.")
    function = re.sub(r"[\W_]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name)).strip("_").lower()
    function += "_job" * (keyword.iskeyword(function) or function in ("job", "print", "str"))
    path = _jobs_folder() / f"{function}.py"
    if path.exists():
        raise Refused(f"{path} exists already.")
    path.write_text(_TEMPLATE.format(name=name, function=function))
    click.echo(f"Wrote {path}. Try it with `taskflow {name}`, and restart running workers to give it to them.")


def _jobs_folder() -> Path:
    """Beside the built-in jobs in a checkout; in a package of the user's own where TaskFlow is installed."""
    built_in = Path("workers/jobs")
    if built_in.resolve() == Path(workers.jobs.__file__).resolve().parent:
        return built_in
    Path(USER_PACKAGE).mkdir(exist_ok=True)
    Path(USER_PACKAGE, "__init__.py").touch()
    return Path(USER_PACKAGE)
