"""Writing a new job."""

import keyword
import re
from pathlib import Path

import click

import workers.jobs
from cli.base import command
from taskflow import load
from taskflow.base.errors import BadInput, Refused
from taskflow.cli.main import built_in_commands
from taskflow.jobs.definition import known_jobs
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
    if name.lower() in {*map(str.lower, known_jobs()), *built_in_commands()}:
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
