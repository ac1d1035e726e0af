"""Demo data."""

import random
import secrets
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

from sqlalchemy import func, insert, select

from shared.environment.guard import refuse_when_deployed, refuse_when_in_doubt
from shared.tasks.tables import Task
from shared.users.accounts import credentials
from shared.users.tables import User
from taskflow import Refused, clock
from taskflow.database import transaction

BATCH = 5000
DEMO_USERS, DEMO_TASKS = 8, 120
_GIVEN = ("Ana", "Ben", "Chloé", "Dev", "Emre", "Fatima", "Gosia", "Hiro", "Inês", "Jonas", "Kemi", "Luis")
_FAMILY = ("Adler", "Baptiste", "Costa", "Dąbrowski", "Eze", "Fischer", "García", "Haddad", "Ito", "Jensen", "Kaya")
_VERBS = ("Review", "Draft", "Approve", "Update", "Archive", "Test", "Plan", "Publish")
_THINGS = ("the budget", "the release notes", "the supplier contract", "the onboarding guide", "the audit report")
_ZONES = ("UTC", "Europe/Warsaw", "America/New_York", "Asia/Tokyo")


def seed(users: int, tasks: int, on_progress: Callable[[int], None] = lambda _: None, *, force: bool = False) -> None:
    """Add members, whose password nobody knows, and tasks among all the users."""
    refuse_when_deployed("add demo data", force=force)
    locked = credentials(secrets.token_urlsafe())
    with transaction() as db:
        refuse_when_in_doubt(db.connection(), "add demo data", force=force)
        first = (db.scalar(select(func.max(User.id))) or 0) + 1
        for start in range(first, first + users, BATCH):
            numbers = range(start, min(start + BATCH, first + users))
            db.connection().execute(insert(User), [_user(number) | locked for number in numbers])
        people = db.scalars(select(User.id).where(User.active)).all()
    if tasks and not people:
        raise Refused("Tasks need users. Seed some with --users.")
    dice = random.Random(first)
    for start in range(0, tasks, BATCH):
        batch = [_task(dice, people) for _ in range(min(BATCH, tasks - start))]
        with transaction() as db:
            db.connection().execute(insert(Task), batch)
        on_progress(start + len(batch))


def _user(number: int) -> dict[str, Any]:
    name = f"{_GIVEN[number % len(_GIVEN)]} {_FAMILY[number % len(_FAMILY)]}"
    return {"name": name, "email": f"demo{number}@example.com", "timezone": _ZONES[number % len(_ZONES)]}


def _task(dice: random.Random, people: Sequence[int]) -> dict[str, Any]:
    due_at = clock.now().replace(minute=0, second=0, microsecond=0) + timedelta(hours=dice.randint(2, 168))
    return {
        "title": f"{dice.choice(_VERBS)} {dice.choice(_THINGS)}",
        "description": dice.choice([None, "Check the figures with finance, then send it round."]),
        "status": dice.choice(["todo", "todo", "in_progress", "done"]),
        "created_by": dice.choice(people),
        "assigned_to": dice.choice(people) if dice.random() < 0.9 else None,
        "due_at": due_at if dice.random() < 0.9 else None,
    }
