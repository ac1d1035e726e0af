import json

from taskflow.database.pools import current_pool
from taskflow.worker.keeper.connection import Connection
from taskflow.worker.keeper.logins import keepers_login, session_settings


def keepers_connection():
    """In this process, with a login that has been through the pipe's JSON."""
    pool = current_pool()
    return Connection(lambda: json.loads(json.dumps(keepers_login(pool, session_settings(pool)))), deadline=30)
