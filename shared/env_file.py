"""The `.env` file: reading it, expanding its variables, and checking who else can read it."""

import os
import re
import stat
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from dotenv.parser import Binding, parse_stream

from taskflow import BadInput

ENV_FILE = Path(".env")

_REFERENCE = re.compile(r"\$\{[^}]*\}|\$(?P<bare>[A-Za-z_]\w*)")
_EXPANDABLE = re.compile(r"\$\{(?P<name>[A-Za-z_]\w*)(:-(?P<default>[^$]*))?\}")
_SINGLE_QUOTED = re.compile(r"[^=]*=\s*'")
_SECRET_NAME = re.compile(r"(PASS(WORD|WD|PHRASE)?|SECRET|TOKEN)S?(?![A-Z])|KEY$", re.IGNORECASE)
# Such a line says where a secret is.
_PLACE_NAME = re.compile(r"(FILE|PATH|DIR|HOME|HOST|URL|URI|ENDPOINT)$", re.IGNORECASE)
_PATH = re.compile(r"\$\{[^}]*\}/")
_URL_PASSWORD = re.compile(r"://(?:\$\{[^}]*\}|[^:/])*+:(.*)@|password=([^&]*)")


def read_env_file(settings_names: Collection[str]) -> dict[str, str]:
    """What it adds to the environment, which wins. The names of settings may be in either case."""
    values: dict[str, str] = {}
    for line in _lines():
        if line.error or (line.key and (line.value is None or "\0" in line.original.string)):
            raise BadInput(f"{_place(line)}: expected NAME=value.")
        if not line.key or line.value is None:
            continue
        name = line.key.upper() if line.key.lower() in settings_names else line.key
        # honcho and systemd copy this file into the environment without expanding it.
        if os.environ.get(name, "") not in ("", line.value):
            continue
        literal = "$" not in line.value or _SINGLE_QUOTED.match(line.original.string)
        try:
            values[name] = line.value if literal else _expand(name, line.value, {**os.environ, **values})
        except ValueError as problem:
            raise BadInput(
                f"{_place(line)}: {name} {problem}. If the $ is meant as it stands, put the value in single quotes."
            ) from None
    return values


def env_file_problems() -> Iterator[tuple[str, str]]:
    """For `doctor`: what is wrong, and what to do about it. A group is taken to have been chosen."""
    if ENV_FILE.is_file() and ENV_FILE.stat().st_mode & (stat.S_IROTH | stat.S_IWOTH):
        yield f"{ENV_FILE.absolute()} holds secrets, and is open to every user of this host.", "Run `chmod 600 .env`."


def _lines() -> list[Binding]:
    if not ENV_FILE.is_file():
        return []
    try:
        with ENV_FILE.open(encoding="utf-8-sig") as file:
            return list(parse_stream(file))
    except UnicodeDecodeError:
        raise BadInput(".env is not UTF-8 text. Save it again as UTF-8.") from None
    except OSError as error:
        raise BadInput(f".env cannot be read: {error.strerror}.") from None


def _place(line: Binding) -> str:
    text = line.original.string  # it begins with the blank lines above it
    blank = text.removesuffix(text.lstrip()).count("\n")
    return f".env, line {line.original.line + blank}"


def _expand(name: str, value: str, known: Mapping[str, str]) -> str:
    """Expand what dotenv and compose agree on. No error quotes the value, which may be a password."""
    passwords = _passwords(name, value)

    def replace(found: re.Match[str]) -> str:
        in_password = any(start <= found.start() < end and found.span() != (start, end) for start, end in passwords)
        if found["bare"]:
            if known.get(found["bare"]) and not in_password:
                raise ValueError("has a $NAME, which only some programs expand. Write it as ${NAME}")
            return found[0]
        if in_password:
            raise ValueError("has a ${...} inside a password, where a variable must stand for the whole of it")
        reference = _EXPANDABLE.fullmatch(found[0])
        if not reference or value[: found.start()].endswith(("$", "\\")):
            raise ValueError("has a ${...} that is neither ${NAME} nor ${NAME:-default}")
        given, default = known.get(reference["name"]), reference["default"]
        if (replacement := given if default is None else given or default) is None:
            raise ValueError("uses a variable that is set neither in the environment nor on an earlier line")
        return replacement

    expanded = _REFERENCE.sub(replace, value)
    if expanded != value and os.path.lexists(value.removeprefix("sqlite:///")):
        raise ValueError("would be expanded, but files are stored under that very name. Move them first")
    return expanded


def _passwords(name: str, value: str) -> list[tuple[int, int]]:
    if _SECRET_NAME.search(name) and not _PLACE_NAME.search(name) and not _PATH.match(value):
        return [(0, len(value))]
    return [found.span(found.lastindex or 0) for found in _URL_PASSWORD.finditer(value)]
