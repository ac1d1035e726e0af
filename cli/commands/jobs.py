"""Listing jobs, and writing a new one."""

import keyword
import re
from pathlib import Path

import click

import workers.jobs
from cli.base import command, json_option, show
from shared.errors import BadInput, Refused
from shared.queue.flags import parameters_of
from shared.queue.jobs import known_jobs, public_jobs
from workers.loading import USER_PACKAGE

_TEMPLATE = '''from shared.queue import job


@job("{name}")
def {function}(message: str = "Hello") -> None:
    """Say in one line what this job does."""
    print(message)
'''


@command("jobs:list")
@click.option("--all", "internal_too", is_flag=True, help="Also the jobs that only code dispatches.")
@json_option
def jobs_list(internal_too: bool, as_json: bool) -> None:
    """List the jobs."""
    rows = [
        {
            **{name: getattr(job, name) for name in ("name", "tries", "backoff", "timeout", "concurrency", "summary")},
            "queue": job.queue_name,
            "rate": job.rate and str(job.rate),
            "flags": " ".join(
                each.opts[0] if isinstance(each, click.Option) else each.opts[0].upper() for each in parameters_of(job)
            ),
        }
        for _, job in sorted((known_jobs() if internal_too else public_jobs()).items())
    ]
    show(rows, ["name", "queue", "tries", "flags", "summary"], as_json=as_json, empty="There are no jobs.")


@command("make:job")
@click.argument("name")
def make_job(name: str) -> None:
    """Write a new job, such as reports:build, where every process finds it."""
    name = name.strip()
    if not re.fullmatch(r"[A-Za-z][\w:.-]{0,99}", name, re.ASCII):
        raise BadInput("A job's name starts with a letter, and has letters, digits and :._- only, as in reports:build.")
    root = click.get_current_context().find_root().command
    if name.lower() in {*map(str.lower, known_jobs()), *getattr(root, "commands", ())}:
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
