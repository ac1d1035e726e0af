"""Finding the app that a process is to serve. No framework is imported unless the app is of that framework."""

import importlib
import inspect
import os
import re
import sys
from importlib.metadata import entry_points, version
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

from taskflow.base.errors import BadInput, Refused
from taskflow.base.redaction import redact
from taskflow.hosting.host import Host
from taskflow.hosting.variables import Settings

APP_VARIABLE = "TASKFLOW_APP"
#: An installed package can name its host under this entry point, in place of TASKFLOW_APP.
ENTRY_POINT = "taskflow.app"
_DJANGO_VARIABLE, _DJANGO_HOST = "DJANGO_SETTINGS_MODULE", "taskflow.django.host:set_up"
_ENV_FILES = (".env", ".flaskenv")


def default_name() -> str | None:
    if name := os.environ.get(APP_VARIABLE, "").strip():
        return name
    if _is_in_a_django_project():
        return _DJANGO_HOST
    if os.environ.get(Settings.variable("app_key")):
        return None
    return next(iter(_installed()), None)


def import_app(name: str) -> object:
    """It takes what `flask --app` does, and also `module:attribute` for a host or a function that makes one."""
    path, _, attribute = name.partition(":")
    try:
        module = importlib.import_module(path if name in (*_installed(), _DJANGO_HOST) else _module_at(path))
        found = getattr(module, attribute.removesuffix("()") or "app", None)
        if isinstance(found, Host) or inspect.isfunction(found):
            return found if isinstance(found, Host) else found()
        if attribute and found is not None and "flask" not in sys.modules:
            return found
        return _flask_cli().find_app_by_string(module, attribute) if attribute else _flask_cli().find_best_app(module)
    except Refused:
        raise
    except Exception as error:
        variable = _DJANGO_VARIABLE if name == _DJANGO_HOST else APP_VARIABLE
        raise _unloadable(variable, os.environ[variable] if name == _DJANGO_HOST else name, error) from error


def load_env_files(name: str | None) -> None:
    """As the `flask` command does, or the two could use different databases. `manage.py` reads none."""
    name = name or os.environ.get(APP_VARIABLE, "").strip()
    if name in _installed() or (not name and not _env_files_choose_a_host() and default_name()):
        return  # that host reads its own
    if os.environ.get("FLASK_SKIP_DOTENV", "").lower() not in ("", "0", "false", "no"):
        return
    if find_spec("dotenv"):
        try:
            _load_as_flask_does()
        except (OSError, ValueError) as error:
            raise BadInput(f"The file .env or .flaskenv cannot be read as UTF-8 text: {error}") from None
    elif any(Path(each).is_file() for each in _ENV_FILES):
        print("There is a .env file here. Install python-dotenv to have it read.", file=sys.stderr)


def _load_as_flask_does() -> None:
    """In ${NAME}, Flask 3.0 prefers the environment's value, and later ones the file's own."""
    import dotenv

    paths = [path for each in _ENV_FILES if (path := dotenv.find_dotenv(each, usecwd=True))]
    if paths and version("flask").startswith("3.0."):
        for path in paths:
            dotenv.load_dotenv(path)
        return
    for name, value in [each for path in paths for each in dotenv.dotenv_values(path).items()]:
        if value is not None:
            os.environ.setdefault(name, value)


def _is_in_a_django_project() -> bool:
    if not (module := os.environ.get(_DJANGO_VARIABLE, "").strip()):
        return False
    try:
        installed = importlib.import_module("django.conf").settings.INSTALLED_APPS
    except Exception as error:
        raise _unloadable(_DJANGO_VARIABLE, module, error) from error
    return any(each.startswith("taskflow.django") for each in installed)


def _env_files_choose_a_host() -> bool:
    texts = (path.read_bytes() for path in map(Path, _ENV_FILES) if os.access(path, os.R_OK) and path.is_file())
    return any(
        re.search(rb"(?m)^[ \t]*(export +)?(TASKFLOW_(APP|KEY)|DJANGO_SETTINGS_MODULE) *= *\S", text) for text in texts
    )


def _module_at(path: str) -> str:
    """Flask knows the way to a file, and from inside a package."""
    if "/" in path or path.endswith(".py") or Path("__init__.py").exists():
        return str(_flask_cli().prepare_import(path))
    if sys.path[:1] != [here := str(Path.cwd())]:
        sys.path.insert(0, here)
    return path


def _installed() -> list[str]:
    return [each.value for each in entry_points(group=ENTRY_POINT)]


def _unloadable(variable: str, name: str, error: Exception) -> BadInput:
    problem = redact(f"{type(error).__name__}: {error}")
    return BadInput(f"{variable} names {redact(name)}, which cannot be loaded. {problem}")


def _flask_cli() -> ModuleType:
    return importlib.import_module("flask.cli")
