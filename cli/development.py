"""`taskflow dev`: everything on one machine, from nothing."""

import os
import secrets
import shlex
import shutil
import socket
import sys
import time
from pathlib import Path

import click
from sqlalchemy import func, select

from cli.run_feed import RunFeed
from cli.supervisor import Supervisor
from shared.env_file import ENV_FILE
from shared.environment.guard import refuse_when_in_doubt
from shared.environment.local_use import refuse_deployed_database
from shared.migrations import migrate
from shared.seeding import DEMO_TASKS, DEMO_USERS, seed
from shared.settings import settings
from shared.users.accounts import NewUser, UserChanges, create_user, password_matches, update_user
from shared.users.tables import User
from shared.users.tokens import login_token
from taskflow import Refused
from taskflow.database import transaction
from taskflow.hosting.keys import generate_key
from workers.loading import load

ADMIN = "admin@example.com"
PASSWORD_FILE = Path("storage/dev-admin-password")


def develop() -> None:
    _write_env_file()
    if settings().deployed:
        raise Refused(f"APP_ENV is {settings().app_env}, and `taskflow dev` adds demo data. Set it to local.")
    refuse_deployed_database()
    if _port_answers():
        raise Refused(f"Port {settings().port} is in use. Stop what uses it, or set PORT to another.")
    with Supervisor() as supervisor:
        if not supervisor.wait_until_the_jobs_load():
            return
        load()
        migrate()
        password = _admin_password()
        admin = _demo_admin(password)
        feed = RunFeed()
        while supervisor.keep_running() and not _port_answers():
            time.sleep(0.1)
        if supervisor.keep_running():
            _greet(admin, password)
        while supervisor.keep_running():
            feed.print_changes()
            time.sleep(0.25)


def _write_env_file() -> None:
    if ENV_FILE.exists():
        return
    environment = os.environ.get("APP_ENV", "").strip().lower()
    if not environment and os.environ.get("DATABASE_URL"):
        raise Refused("DATABASE_URL is set and APP_ENV is not, so this may be production. If not, set APP_ENV=local.")
    if environment in ("local", "testing", ""):
        _write_secret(ENV_FILE, f"APP_ENV=local\nAPP_KEY={generate_key()}\n")


def _admin_password() -> str:
    if not PASSWORD_FILE.exists():
        _write_secret(PASSWORD_FILE, secrets.token_hex(8))
    return PASSWORD_FILE.read_text().strip()


def _write_secret(path: Path, text: str) -> None:
    path.parent.mkdir(0o700, exist_ok=True)
    path.touch(0o600)
    path.write_text(text)


def _demo_admin(password: str) -> User:
    """The login that is printed must work, whatever was done to the account since the last start."""
    with transaction() as db:
        admin = db.scalar(select(User).where(User.email == ADMIN))
        if admin and admin.admin and admin.active and password_matches(admin, password):
            return admin
        refuse_when_in_doubt(db.connection(), "set up the demo admin", force=False)
        if admin is None:
            admin = create_user(db, NewUser(name="Demo Admin", email=ADMIN, password=password, admin=True))
            if db.scalar(select(func.count()).select_from(User)) == 1:
                seed(DEMO_USERS, DEMO_TASKS)
        else:
            admin = update_user(db, admin.id, UserChanges(password=password, admin=True, active=True))
    return admin


def _port_answers() -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", settings().port)) == 0


def _greet(admin: User, password: str) -> None:
    url = f"http://localhost:{settings().port}"
    script = Path(sys.argv[0]).absolute()
    call = "taskflow" if shutil.which("taskflow") == str(script) else shlex.quote(os.path.relpath(script))
    click.echo(f"""
TaskFlow is running at {url}
  Dashboard  {url}/ops
  API docs   {url}/docs
  Login      {ADMIN}
  Password   {password}

Ask for an export:
  curl -X POST {url}/api/v1/exports -H 'Authorization: Bearer {login_token(admin)}'

Run a command, from this folder in another terminal:
  {call} tasks:remind

Runs appear below as they happen. Ctrl-C stops everything.
""")
