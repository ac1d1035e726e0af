"""What libpq must be told in order to connect as asyncpg does."""

import hashlib
import inspect
import os
import re
import ssl
from collections.abc import Mapping
from pathlib import Path
from tempfile import NamedTemporaryFile, gettempdir
from typing import Any

from sqlalchemy.util import await_only

from taskflow.base.errors import BadInput, Refused
from taskflow.database.connecting import UNFOLLOWABLE, Options

_RENAMED = {"database": "dbname"}
_ALIKE = ("user", "passfile", "service", "krbsrvname", "gsslib", "target_session_attrs")
#: They say how the app's connections behave, and not where they lead or how safely.
_OF_THE_CLIENT = re.compile(r"(command_)?timeout|loop|\w+_class|\w*statement\w*")
_PROTOCOLS = {ssl.TLSVersion.TLSv1_3: "TLSv1.3"}


def libpq_options(arguments: list[Any], given: Options) -> Options:
    """Call it in SQLAlchemy's greenlet, since a password may have to be awaited."""
    from psycopg.conninfo import conninfo_to_dict

    given = {name: value for name, value in given.items() if value is not None}
    options: Options = conninfo_to_dict(given.pop("dsn", next(iter(arguments), "")))
    for name, value in given.items():
        if name in _ALIKE or name in _RENAMED:
            options[_RENAMED.get(name, name)] = str(getattr(value, "value", value))
        elif name in ("host", "port"):
            options[name] = ",".join(map(str, value)) if isinstance(value, list | tuple) else value
        elif name == "password":
            value = value() if callable(value) else value
            options[name] = await_only(value) if inspect.isawaitable(value) else value
        elif name == "server_settings":
            options["options"] = f"{options.get('options', '')} {_switches(value)}".strip()
        elif name == "ssl":
            options |= _tls(value)
        elif name == "direct_tls":
            options |= {"sslnegotiation": "direct"} if value else {}
        elif not _OF_THE_CLIENT.fullmatch(name):
            raise BadInput(UNFOLLOWABLE.format(f"gives asyncpg `{name}`, which psycopg does not have"))
    return options


def _switches(settings: Mapping[str, str]) -> str:
    pairs = (f"{name}={value}" for name, value in settings.items() if name != "application_name")
    return " ".join("-c " + re.sub(r"[\\\s]", r"\\\g<0>", each) for each in pairs)


def _tls(given: Any) -> Options:
    """A client's certificate cannot be read from a context. A server that wants one refuses the login, and says so."""
    if given is False:
        return {"sslmode": "disable"}
    if isinstance(given, str):
        return {"sslmode": given.replace("_", "-")}
    context = ssl.create_default_context() if given is True else given
    if not isinstance(context, ssl.SSLContext):
        raise BadInput(UNFOLLOWABLE.format("gives asyncpg an `ssl` that psycopg cannot follow"))
    options = {"sslmode": "require", "ssl_min_protocol_version": _PROTOCOLS.get(context.minimum_version, "TLSv1.2")}
    if context.verify_mode == ssl.CERT_NONE:
        return options
    if context.verify_flags & ssl.VERIFY_CRL_CHECK_CHAIN:
        raise BadInput(UNFOLLOWABLE.format("checks lists of revoked certificates, which its SSLContext does not show"))
    return options | {
        "sslmode": "verify-full" if context.check_hostname else "verify-ca",
        "sslrootcert": _roots(context),
    }


def _roots(context: ssl.SSLContext) -> str:
    """libpq reads them only from a file."""
    roots = "".join(map(ssl.DER_cert_to_PEM_cert, context.get_ca_certs(binary_form=True)))
    if not roots:
        raise BadInput(UNFOLLOWABLE.format("has an SSLContext that does not show which certificates it trusts"))
    # All processes share it, since one that is forked for an attempt could not remove a file of its own.
    (folder := Path(gettempdir(), f"taskflow-roots-{os.getuid()}")).mkdir(0o700, exist_ok=True)
    if (found := folder.lstat()).st_uid != os.getuid() or found.st_mode & 0o077:
        raise Refused(
            f"Other users can change {folder}, where TaskFlow keeps the certificates that it trusts. Remove it."
        )
    path = folder / hashlib.sha256(roots.encode()).hexdigest()
    if not path.exists():
        with NamedTemporaryFile("w", dir=folder, delete=False) as file:  # another thread must not read half of it
            file.write(roots)
        Path(file.name).replace(path)
    return str(path)
