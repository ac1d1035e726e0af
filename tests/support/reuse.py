"""Each test has a new app and new engines. A real process has one of each, and does this work only once."""

import sqlite3
from functools import cache

from jinja2 import BytecodeCache, Environment
from sqlalchemy import Pool, event
from sqlalchemy.sql import ClauseElement
from sqlalchemy.util import LRUCache
from werkzeug.routing import Rule

from taskflow.database import pools
from taskflow.hosting import locating


def spare_repeated_work():
    _compile_builders_on_first_use()
    _share_compiled_statements()
    _share_compiled_templates()
    event.listen(Pool, "connect", _do_not_wait_for_the_disk)
    locating._installed = cache(locating._installed)  # it reads the metadata of every package


def forget_pools():
    """Those of earlier tests stay until the collector finds them, and each change of settings would close them all."""
    pools._pools.clear()


def _do_not_wait_for_the_disk(connection, _record):
    """As the tests' PostgreSQL does not. It would matter only if the power failed."""
    if isinstance(connection, sqlite3.Connection):
        connection.execute("PRAGMA synchronous = OFF")


def _compile_builders_on_first_use():
    """Werkzeug compiles two URL builders for each route, which is most of the time that a new app takes."""
    compile_now = Rule._compile_builder

    def compile_later(rule, append_unknown=True):
        compiled = cache(lambda: compile_now(rule, append_unknown))
        return lambda rule, /, **values: compiled()(rule, **values)

    Rule._compile_builder = compile_later


class _Statements:
    """SQLAlchemy's keys begin with the engine's own dialect. Here, dialects that write the same SQL are one."""

    def __init__(self):
        self._compiled = LRUCache(3000)

    def get(self, key):
        return self._compiled.get(self._shared(*key))

    def __setitem__(self, key, compiled):
        self._compiled[self._shared(*key)] = compiled

    @staticmethod
    def _shared(dialect, *rest):
        return type(dialect), dialect.paramstyle, dialect.server_version_info, dialect.default_schema_name, *rest


def _share_compiled_statements():
    compile_with, statements = ClauseElement._compile_w_cache, _Statements()

    def compile_shared(statement, dialect, *, compiled_cache, **options):
        shared = None if compiled_cache is None else statements
        return compile_with(statement, dialect, compiled_cache=shared, **options)

    ClauseElement._compile_w_cache = compile_shared


class _Templates(BytecodeCache):
    def __init__(self):
        self._compiled = {}

    def load_bytecode(self, bucket):
        bucket.code = self._compiled.get(self._key(bucket))

    def dump_bytecode(self, bucket):
        self._compiled[self._key(bucket)] = bucket.code

    @staticmethod
    def _key(bucket):
        """The service and other apps compile the same template with different options."""
        jinja = bucket.environment
        escaping = getattr(jinja.autoescape, "__func__", jinja.autoescape)
        return bucket.key, bucket.checksum, jinja.trim_blocks, jinja.lstrip_blocks, escaping, *jinja.extensions


def _share_compiled_templates():
    initialise, templates = Environment.__init__, _Templates()

    def initialise_shared(environment, *arguments, **options):
        initialise(environment, *arguments, **options)
        environment.bytecode_cache = environment.bytecode_cache or templates

    Environment.__init__ = initialise_shared
