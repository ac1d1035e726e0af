"""Creating and changing users."""

import secrets
import unicodedata
from functools import cache
from typing import Any

from argon2 import PasswordHasher
from argon2.exceptions import VerifyMismatchError
from pydantic import BaseModel, ConfigDict, Field
from sqlalchemy import delete, select
from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import Session

from shared.database import lock
from shared.errors import Invalid, NotFound
from shared.fields import Email, Name, Password, Zone
from shared.mail.addresses import normalise_address
from shared.users.tables import Token, User

# OWASP's first choice. The library's default takes 64 MB a hash, which parallel logins would multiply.
_hasher = PasswordHasher(time_cost=2, memory_cost=19 * 1024, parallelism=1)


class Registration(BaseModel):
    model_config = ConfigDict(extra="forbid")

    name: Name
    email: Email
    password: Password
    timezone: Zone = "UTC"


class NewUser(Registration):
    admin: bool = False


class OwnChanges(BaseModel):
    """What is left out stays as it is."""

    model_config = ConfigDict(extra="forbid")

    name: Name = Field(default_factory=str)
    email: Email = Field(default_factory=str)
    password: Password = Field(default_factory=str)
    timezone: Zone = Field(default_factory=str)
    reminders: bool = Field(default_factory=bool)


class UserChanges(OwnChanges):
    admin: bool = Field(default_factory=bool)
    active: bool = Field(default_factory=bool)


def create_user(db: Session, given: Registration) -> User:
    user = User(**given.model_dump(exclude={"password"}), **credentials(given.password))
    _save(db, user, {})
    return user


def update_user(db: Session, user_id: int, given: OwnChanges) -> User:
    changes = given.model_dump(exclude_unset=True)
    if "password" in changes:
        changes |= credentials(changes.pop("password"))
    if changes.get("active") is False:
        changes["stamp"] = secrets.token_hex(8)  # so that old tokens stay dead if the user comes back
    if False in (changes.get("admin"), changes.get("active")):
        _keep_an_admin(db, user_id, "admin" if changes.get("admin") is False else "active")
    user = db.get(User, user_id, with_for_update={"key_share": True}, populate_existing=True)
    if user is None:
        raise NotFound("There is no such user.")
    _save(db, user, changes)
    if "stamp" in changes:
        db.execute(delete(Token).where(Token.user_id == user.id))
    return user


def user_by_email(db: Session, email: str) -> User:
    if user := db.scalar(select(User).where(User.email == normalise_address(email))):
        return user
    raise NotFound(f"No user has the address {email.strip()}.")


def active_user(db: Session, email: str) -> User | None:
    """`email` is normalised."""
    return db.scalar(select(User).where(User.email == email, User.active))


def list_users(db: Session, *, after: int, limit: int, inactive_too: bool) -> list[User]:
    query = select(User).where(User.id > after).order_by(User.id).limit(limit)
    return list(db.scalars(query if inactive_too else query.where(User.active)))


def credentials(password: str) -> dict[str, str]:
    return {"password_hash": _hasher.hash(_canonical(password)), "stamp": secrets.token_hex(8)}


def password_matches(user: User | None, password: str) -> bool:
    """Takes as long for an unknown user as for a known one."""
    try:
        return _hasher.verify(user.password_hash if user else _decoy(), _canonical(password)) and user is not None
    except VerifyMismatchError:
        return False


def _canonical(password: str) -> str:
    # Keyboards differ in whether é is one character or two.
    return unicodedata.normalize("NFC", password)


@cache
def _decoy() -> str:
    return _hasher.hash(secrets.token_hex())


def _save(db: Session, user: User, changes: dict[str, Any]) -> None:
    try:
        with db.begin_nested():
            for name, value in changes.items():
                setattr(user, name, value)
            db.add(user)
    except IntegrityError:
        raise Invalid("email", "That address belongs to another user.") from None


def _keep_an_admin(db: Session, user_id: int, field: str) -> None:
    lock(db, "admins")
    if db.scalars(select(User.id).where(User.admin, User.active).limit(2)).all() == [user_id]:
        raise Invalid(field, "This is the only active admin. Promote another user first.")
