"""A database as a careful operator sets it up: the login has a password, and no right until it takes on a role."""

import secrets
from pathlib import Path

from sqlalchemy import create_engine, event

from tests.support.waiting import wait_for

TOKEN = Path("token")


class Tenancy:
    """Its owner has the schemas `shop` and `blog`. The login's password is in the file TOKEN."""

    def __init__(self, server):
        self.server, self.database = server, server.new_database()
        self.login, self.owner = f"login_{self.database}", f"owner_{self.database}"
        self.url = f"postgresql+psycopg://{self.login}@127.0.0.1:{server.port}/{self.database}"
        self.sql(f"CREATE ROLE {self.owner}; CREATE ROLE {self.login} LOGIN NOINHERIT IN ROLE {self.owner}")
        self.sql("; ".join(f"CREATE SCHEMA {each} AUTHORIZATION {self.owner}" for each in ("shop", "blog")))
        self.tokens = []
        self.new_token()
        rules, loaded_at = server.folder / "data/pg_hba.conf", self.sql("SELECT pg_conf_load_time()")
        rules.write_text(f"host all {self.login} 127.0.0.1/32 password\n{rules.read_text()}")
        self.sql("SELECT pg_reload_conf()")
        wait_for(lambda: self.sql("SELECT pg_conf_load_time()") != loaded_at)

    def sql(self, statement):
        return self.server.sql(statement, self.database)

    def new_token(self):
        """The last one stops working. This is longer than a pipe keeps whole, as some of Entra ID's are."""
        self.tokens.append(token := secrets.token_hex(2500))
        self.sql(f"ALTER ROLE {self.login} PASSWORD '{token}'")
        TOKEN.with_suffix(".new").write_text(token)
        TOKEN.with_suffix(".new").replace(TOKEN)

    def cut_connections(self, name="%"):
        theirs = f"usename = '{self.login}' AND application_name LIKE '{name}'"
        return self.sql(f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE {theirs}")

    def engine(self, schema="shop", **options):
        made = create_engine(self.url, **options)
        give_tokens(made)
        take_on(made, self.owner, schema)
        return made


def give_tokens(engine):
    @event.listens_for(engine, "do_connect")
    def give(_dialect, _record, _arguments, options):
        options["password"] = TOKEN.read_text()

    return give


def take_on(engine, role, schema):
    @event.listens_for(engine, "connect")
    def connected(connection, _record):
        connection.cursor().execute(f"SET ROLE {role}")
        connection.cursor().execute(f"SET search_path = {schema}")

    return connected
