"""What the text of a statement shows: whether it writes, and whether only to a temporary table."""

import re

from sqlalchemy import Connection

_WRITE = re.compile(r"\s*(insert|update|delete|replace|merge)\b", re.IGNORECASE)
_TEMPORARY = re.compile(
    r"\b(?:create\s+(?:or\s+replace\s+|local\s+)?|into\s+)temp(?:orary)?\s+"
    r'(?:table\s+)?(?:if\s+not\s+exists\s+)?"?(\w*)',
    re.IGNORECASE,
)
_TARGET = re.compile(r'\s*\w+\s+(?:or\s+\w+\s+)?(?:into\s+|from\s+)?(?:(?:pg_)?temp\.)?"?(\w+)', re.IGNORECASE)
_TEMPORARY_NAMES = "taskflow.temporary_tables"


def is_a_write(statement: str) -> bool:
    return bool(_WRITE.match(statement))


def note_temporary(connection: Connection, statement: str) -> bool:
    """Whether it makes a temporary table, which may outlive the transaction."""
    lowered = statement.lower()
    names = _TEMPORARY.findall(lowered) if "temp" in lowered else []  # which is many times quicker
    if names:
        connection.info.setdefault(_TEMPORARY_NAMES, set()).update(names)
    return bool(names)


def temporary_target(connection: Connection, statement: str) -> str | None:
    """The table that it writes to, if this connection has made a temporary one of that name."""
    names = connection.info.get(_TEMPORARY_NAMES)
    target = _TARGET.match(statement) if names and is_a_write(statement) else None
    return target[1].lower() if names and target and target[1].lower() in names else None
