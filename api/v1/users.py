from pydantic import BaseModel, Field

from api.admission import hashes_passwords
from api.credentials import client_address
from api.v1.base import Next, Output, PageQuery, Secret, api_blueprint, bearer, caller
from shared.users.accounts import NewUser, OwnChanges, UserChanges, create_user, list_users
from shared.users.login import confirm_password
from shared.users.permissions import allow_login_to_change, allow_program_to_change, allow_program_to_create
from shared.users.tables import User
from shared.users.tokens import login_token
from taskflow import Forbidden
from taskflow.database import reading, transaction
from workers.jobs.login_changed import announce_change
from workers.jobs.remind import update_user_and_reminders
from workers.jobs.welcome import welcome

blueprint = api_blueprint("users")
_ADMINS_ONLY = {403: "The caller is not an admin."}
_NOT_ALLOWED = {403: "The caller is not an admin, or this needs a login and not a program's token."}
_THROTTLED = {429: "Too many wrong passwords."}


class Colleague(Output):
    id: int
    name: str


class Profile(Colleague):
    email: str
    timezone: str
    reminders: bool
    reminder_time: str | None
    overdue_reminders: bool
    assignment_mail: bool
    admin: bool
    active: bool


class ChangedProfile(Profile):
    token: str | None = Field(None, description="After a new password or address: the one login that still works.")


class ConfirmedChanges(OwnChanges):
    current_password: Secret | None = Field(
        None, exclude=True, description="The caller's. Needed to change their own `email` or `password`."
    )


class ConfirmedUserChanges(ConfirmedChanges, UserChanges):
    pass


class UserPage(BaseModel):
    data: list[Profile | Colleague]
    next: Next


class UserQuery(PageQuery):
    details: bool = Field(False, description="For admins: whole profiles, and deactivated users too.")


@blueprint.get("/me")
@blueprint.output(Profile)
def me() -> Profile:
    """Read your profile"""
    return Profile.model_validate(caller())


@blueprint.patch("/me")
@hashes_passwords
@blueprint.input(ConfirmedChanges, arg_name="given")
@blueprint.output(ChangedProfile)
@blueprint.doc(responses={403: "A program's token cannot change the password or the address."} | _THROTTLED)
def change_me(given: ConfirmedChanges) -> ChangedProfile:
    """Change your profile"""
    user = _change(caller().id, given)
    # Only against the password: a change made elsewhere meanwhile must not hand a borrowed token a new one.
    ended_logins = given.current_password is not None and given.differences_from(caller()) & {"email", "password"}
    return ChangedProfile.model_validate(user).model_copy(update={"token": login_token(user) if ended_logins else None})


@blueprint.get("/users")
@blueprint.input(UserQuery, location="query", arg_name="query")
@blueprint.output(UserPage)
@blueprint.doc(responses=_ADMINS_ONLY)
def index(query: UserQuery) -> UserPage:
    """List the people who can be assigned a task"""
    if query.details:
        _require_admin()
    with reading() as db:
        users, cursor = query.fetch(
            lambda limit: list_users(db, after=query.cursor, limit=limit, inactive_too=query.details)
        )
    return UserPage(
        data=[(Profile if query.details else Colleague).model_validate(user) for user in users], next=cursor
    )


@blueprint.post("/users")
@hashes_passwords
@blueprint.input(NewUser, arg_name="given")
@blueprint.output(Profile, 201)
@blueprint.doc(responses=_NOT_ALLOWED)
def create(given: NewUser) -> Profile:
    """Create a user"""
    _require_admin()
    if bearer().is_program:
        allow_program_to_create(given)
    with transaction() as db:
        user = create_user(db, given)
        welcome.dispatch(user.id)
    return Profile.model_validate(user)


@blueprint.patch("/users/<int:id>")
@hashes_passwords
@blueprint.input(ConfirmedUserChanges, arg_name="given")
@blueprint.output(Profile)
@blueprint.doc(responses={403: f"{_NOT_ALLOWED[403]} Or it changes another admin's address or password."} | _THROTTLED)
def change(id: int, given: ConfirmedUserChanges) -> Profile:
    """Change, promote or deactivate a user"""
    _require_admin()
    return Profile.model_validate(_change(id, given))


def _require_admin() -> None:
    if not caller().admin:
        raise Forbidden("Only an admin may do this.")


def _change(user_id: int, given: ConfirmedChanges) -> User:
    if given.current_password is not None:
        confirm_password(caller(), given.current_password, client_address())

    def before(user: User) -> None:
        if bearer().is_program:
            allow_program_to_change(user, given)
        else:
            allow_login_to_change(user, given, caller=caller(), confirmed=given.current_password is not None)
        announce_change(user, given)

    with transaction() as db:
        return update_user_and_reminders(db, user_id, given, before)
