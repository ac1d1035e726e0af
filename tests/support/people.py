"""Users, their tasks and their clients."""

import re
from datetime import timedelta
from functools import cache
from unittest.mock import patch

from api.app import create_app
from shared.tasks.tables import Task
from shared.users import accounts
from shared.users.accounts import NewUser, create_user
from shared.users.passwords import hash_password
from shared.users.tokens import login_token
from taskflow import clock
from taskflow.database import transaction

PASSWORD = "correct horse"
_hashed_once = cache(hash_password)


def person(name="Ana", **fields):
    given = {"email": f"{name.lower()}@example.com", "password": PASSWORD} | fields
    with transaction() as db, patch.object(accounts, "hash_password", _hashed_once):
        return create_user(db, NewUser(name=name, **given))


def task(creator, title="A task", *, to=None, hours=None, **fields):
    due = {} if hours is None else {"due_at": clock.now().replace(microsecond=0) + timedelta(hours=hours)}
    with transaction() as db:
        db.add(made := Task(title=title, created_by=creator.id, assigned_to=to and to.id, **due | fields))
    return made


def bearer(user):
    return {"Authorization": f"Bearer {login_token(user)}"}


def client(user=None, app=None):
    """A client of the app in this process."""
    made = (app or create_app()).test_client()
    if user:
        made.environ_base["HTTP_AUTHORIZATION"] = bearer(user)["Authorization"]
    return made


def holder(token):
    """A client that sends this token."""
    made = client()
    made.environ_base["HTTP_AUTHORIZATION"] = f"Bearer {token.strip()}"
    return made


def csrf(page):
    return re.search(r'name="csrf" value="([^"]+)"', page.text)[1]
