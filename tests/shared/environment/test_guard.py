"""A local or testing process, and a database that a deployment uses."""

import re
from pathlib import Path

import pytest
from sqlalchemy import event, text

from shared.environment.guard import DeployedDatabase
from shared.migrations import migrate, migrate_fresh
from shared.settings import settings
from taskflow.base.errors import Refused
from taskflow.database import engine, reading, transaction
from taskflow.database.pools import Pool
from taskflow.ledger.leases import WORKER, Lease
from taskflow.migrations import pending_migrations
from tests.support.people import person
from tests.support.production import PRODUCTION, deploy
from tests.support.release import on_first_release, release_folder, with_moved_imports
from tests.support.site import configure

REAL_ADMIN = """
from shared.database import transaction
from shared.users.accounts import NewUser, create_user
with transaction() as db:
    create_user(db, NewUser(name="Admin", email="root@example.com", password="correct horse", admin=True))
"""
DEV = "from cli.development import _demo_admin\n_demo_admin('correct horse')\n"


def users():
    with reading() as db:
        return db.scalar(text("SELECT count(*) FROM users"))


@pytest.fixture
def production(empty_database):
    deploy()
    migrate()
    return person()


@pytest.mark.parametrize("app_env", ["local", "testing"])
def test_no_local_connection_reaches_a_deployed_database(production, taskflow, app_env):
    configure(APP_ENV=app_env)
    for command in (["migrate"], ["migrate:fresh"], ["migrate:fresh", "--force"], ["db:seed", "--force"]):
        assert f"APP_ENV is {app_env}, but the database" in taskflow(*command, code=2)
    with pytest.raises(DeployedDatabase), transaction() as db:
        db.execute(text("DELETE FROM users"))
    with pytest.raises(DeployedDatabase), Pool(deadline=5).in_use():
        users()
    deploy()
    assert users() == 1


def test_database_that_was_migrated_locally_is_deployed_by_its_first_use(database):
    deploy()
    users()
    configure(APP_ENV="local")
    with pytest.raises(DeployedDatabase, match="belongs to a deployment"):
        users()


def test_deployment_that_may_only_read_still_gets_in(postgres):
    name = engine().url.database
    postgres.sql(f"CREATE ROLE {name} LOGIN IN ROLE pg_read_all_data")
    configure(**PRODUCTION, DATABASE_URL=postgres.url(name).replace("postgres@", f"{name}@"))
    assert users() == 0


def test_guard_costs_a_transaction_nothing():
    statements = []
    event.listen(engine(), "connect", lambda connection, _: connection.set_trace_callback(statements.append))
    users()
    users()
    assert statements == ["BEGIN", "SELECT count(*) FROM users", "COMMIT"] * 2


@pytest.mark.processes
@pytest.mark.parametrize("script", ["", REAL_ADMIN + DEV], ids=["no accounts", "dev was run on it later"])
def test_first_releases_deployment_is_refused_before_and_after_its_upgrade(empty_database, script):
    on_first_release(script, **PRODUCTION)
    for attempt in (migrate, migrate_fresh, users):
        with pytest.raises(DeployedDatabase, match="may belong"):
            attempt()
    deploy()
    assert migrate()
    assert users() == (2 if script else 0)
    configure(APP_ENV="local")
    with pytest.raises(DeployedDatabase, match="belongs"):
        users()


@pytest.mark.processes
@pytest.mark.parametrize(
    "script", [DEV + REAL_ADMIN, "from shared.seeding import seed\nseed(10, 1)"], ids=["dev", "seed"]
)
def test_first_releases_local_database_upgrades(empty_database, script):
    on_first_release(script, APP_ENV="local")
    assert migrate()
    assert (pending_migrations(), users()) == ([], 10)


@pytest.mark.processes
def test_first_releases_default_file_upgrades_whatever_it_holds():
    Path("storage/taskflow.db").unlink()
    on_first_release(REAL_ADMIN, APP_ENV="local")
    assert migrate()
    assert users() == 1


@pytest.mark.processes
@pytest.mark.parametrize("where", ["sqlite", "postgres", "default file"])
def test_unmarked_database_with_real_accounts_is_erased_or_seeded_only_once_it_is_marked(request, taskflow, where):
    Path("storage/taskflow.db").unlink()
    if where == "postgres":
        server = request.getfixturevalue("postgres")
        configure(DATABASE_URL=server.url(server.new_database()))
    elif where == "sqlite":
        configure(DATABASE_URL="sqlite:///named.db")
    on_first_release(REAL_ADMIN if where == "default file" else DEV + REAL_ADMIN, APP_ENV="local")
    before = users()
    assert "holds real accounts" in taskflow("migrate:fresh", code=1)
    assert migrate()
    for command in ("migrate:fresh", "db:seed"):
        assert "holds real accounts" in taskflow(command, code=1)
    assert users() == before
    taskflow("db:mark-local", "--yes")
    taskflow("migrate:fresh")
    assert users() == 0


@pytest.mark.processes
def test_unmarked_database_that_was_upgraded_locally_is_deployed_by_its_first_use(empty_database):
    on_first_release(DEV + REAL_ADMIN, APP_ENV="local")
    migrate()
    deploy()
    users()
    configure(APP_ENV="local")
    with pytest.raises(DeployedDatabase, match="belongs to a deployment"):
        users()


@pytest.mark.processes
def test_first_releases_demo_database_is_erased_unasked(empty_database):
    on_first_release(DEV, APP_ENV="local")
    migrate_fresh()
    assert users() == 0


def test_copy_is_used_locally_once_it_is_marked(production, taskflow):
    assert "APP_ENV is production" in taskflow("db:mark-local", "--yes", code=1)
    configure(APP_ENV="local")
    assert "Nothing was changed" in taskflow("db:mark-local", code=1, answer="")
    taskflow("db:mark-local", "--yes")
    assert users() == 1


@pytest.mark.processes
def test_copy_from_the_first_release_is_marked_and_then_upgraded(empty_database, taskflow):
    on_first_release(REAL_ADMIN, **PRODUCTION)
    taskflow("db:mark-local", "--yes")
    assert "Applied" in taskflow("migrate")
    assert users() == 1


def test_database_with_a_living_worker_is_no_copy(production, taskflow):
    Lease(WORKER, seconds=3600).renew()
    configure(APP_ENV="local")
    assert "is using this database" in taskflow("db:mark-local", "--yes", code=1)
    with pytest.raises(DeployedDatabase):
        users()


def test_fresh_migration_in_a_deployment_takes_force_and_leaves_it_deployed(production):
    with pytest.raises(Refused, match="APP_ENV is production"):
        migrate_fresh()
    assert users() == 1
    migrate_fresh(force=True)
    configure(APP_ENV="local")
    with pytest.raises(DeployedDatabase):
        users()


def test_fresh_migration_is_refused_when_only_the_settings_were_read_again(production, monkeypatch):
    monkeypatch.setenv("APP_ENV", "testing")
    monkeypatch.setenv("DATABASE_URL", "sqlite:///test.db")
    settings.cache_clear()
    with pytest.raises(DeployedDatabase):
        migrate_fresh()


def test_first_releases_conftest_cannot_empty_the_production_of_an_env_file(production, site):
    given = PRODUCTION | {"DATABASE_URL": settings().database_url}
    Path(".env").write_text("".join(f"{name}={value}\n" for name, value in given.items()))
    page = with_moved_imports((release_folder() / "docs/testing.md").read_text())
    conftest, test = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    Path("conftest.py").write_text(f"from shared.settings import settings\nsettings()\n{conftest}")
    Path("test_welcome.py").write_text(test)
    result = site.run("pytest", "-q", "test_welcome.py", PYTEST_DISABLE_PLUGIN_AUTOLOAD=1, **dict.fromkeys(given))
    assert "APP_ENV is production" in result.stdout
    with reading() as db:
        assert db.scalars(text("SELECT stamp FROM users")).all() == [production.stamp]
