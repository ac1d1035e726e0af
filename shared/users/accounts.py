"""Creating and changing users."""

import secrets
from collections.abc import Callable
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, Field
from sqlalchemy import delete, select
from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import Session

from shared.addresses import normalise_address
from shared.errors import Invalid
from shared.fields import Email, Name, Password, Zone
from shared.users.passwords import hash_password, verify_password
from shared.users.tables import Token, User, new_nonce
from taskflow import NotFound
from taskflow.database import lock
from taskflow.schedule import parse_time

TimeOfDay = Annotated[str, Field(max_length=20), AfterValidator(lambda text: f"{parse_time(text):%H:%M}")]
_NAME = "As other users see it."
_EMAIL = "The address to log in with, and for mail. Letter case does not count."
_PASSWORD = "From 8 to 1,000 characters."
_ZONE = "An IANA zone, for bare dates, repeating tasks and the times in mail."
_ADMIN = "An admin sees every task, manages users, and may open `/ops`."


class Registration(BaseModel):
    model_config = ConfigDict(extra="forbid")

    name: Name = Field(description=_NAME)
    email: Email = Field(description=_EMAIL)
    password: Password = Field(description=_PASSWORD)
    timezone: Zone = Field("UTC", description=_ZONE)


class NewUser(Registration):
    admin: bool = Field(False, description=_ADMIN)


class OwnChanges(BaseModel):
    """What is left out stays as it is."""

    model_config = ConfigDict(extra="forbid")

    name: Name = Field(default_factory=str, description=_NAME)
    email: Email = Field(default_factory=str, description=_EMAIL)
    password: Password = Field(default_factory=str, description=_PASSWORD)
    timezone: Zone = Field(default_factory=str, description=_ZONE)
    reminders: bool = Field(default_factory=bool, description="Mail the daily reminder, and each task's own.")
    reminder_time: TimeOfDay | None = Field(
        None,
        description="Of the daily reminder, in the user's zone. With null, it is the usual time.",
        examples=["08:00"],
    )
    overdue_reminders: bool = Field(default_factory=bool, description="List overdue tasks in it again.")
    assignment_mail: bool = Field(default_factory=bool, description="Mail the tasks that others assign to the user.")

    def differences_from(self, user: User) -> set[str]:
        """The fields that this would change. A password always counts."""
        given = self.model_dump(exclude_unset=True)
        return {name for name, value in given.items() if name == "password" or value != getattr(user, name)}


class UserChanges(OwnChanges):
    admin: bool = Field(default_factory=bool, description=_ADMIN)
    active: bool = Field(default_factory=bool, description="With false, the user cannot log in and gets no mail.")


def create_user(db: Session, given: Registration) -> User:
    user = User(**given.model_dump(exclude={"password"}), **credentials(given.password))
    _save(db, user, {})
    return user


def update_user(db: Session, user_id: int, given: OwnChanges, before: Callable[[User], None] = lambda _: None) -> User:
    """`before` sees the user locked and still unchanged, and may refuse the change by raising."""
    changes = given.model_dump(exclude_unset=True)
    if "password" in changes:
        changes |= credentials(changes.pop("password"))
    if changes.get("active") is False:
        changes["stamp"] = secrets.token_hex(8)  # so that old tokens stay dead if the user comes back
    may_remove_an_admin = False in (changes.get("admin"), changes.get("active"))
    if may_remove_an_admin:
        lock(db, "admins")
    user = db.get(User, user_id, with_for_update={"key_share": True}, populate_existing=True)
    if user is None:
        raise NotFound("There is no such user.")
    before(user)
    if may_remove_an_admin:
        _keep_an_admin(db, user_id, "admin" if changes.get("admin") is False else "active")
    if user.admin and changes.get("admin") is False:
        changes["was_admin"] = True
    if "email" in given.differences_from(user):
        changes["nonce"] = new_nonce()  # so that old logins and links stay dead if the address comes back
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
    return {"password_hash": hash_password(password), "stamp": secrets.token_hex(8)}


def password_matches(user: User | None, password: str) -> bool:
    """Takes as long for an unknown user as for a known one."""
    return verify_password(user.password_hash if user else None, password)


def _save(db: Session, user: User, changes: dict[str, Any]) -> None:
    try:
        with db.begin_nested():
            for name, value in changes.items():
                setattr(user, name, value)
            db.add(user)
    except IntegrityError:
        raise Invalid("email", "That address belongs to another user.") from None


def _keep_an_admin(db: Session, user_id: int, field: str) -> None:
    if db.scalars(select(User.id).where(User.admin, User.active).limit(2)).all() == [user_id]:
        raise Invalid(field, "This is the only active admin. Promote another user first.")
