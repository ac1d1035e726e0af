from pydantic import BaseModel, Field

from api.credentials import bearer_token
from api.v1.base import Output, PageQuery, api_blueprint, caller
from shared.database import reading, transaction
from shared.errors import Forbidden
from shared.users.accounts import NewUser, OwnChanges, UserChanges, create_user, list_users, update_user
from shared.users.tokens import is_programs, login_token
from workers.jobs.welcome import welcome

blueprint = api_blueprint("users")
_ADMINS_ONLY = {403: "The caller is not an admin."}


class Colleague(Output):
    id: int
    name: str


class Profile(Colleague):
    email: str
    timezone: str
    reminders: bool
    admin: bool
    active: bool


class ChangedProfile(Profile):
    token: str | None = Field(None, description="After a change of password: the one token that still works.")


class UserPage(BaseModel):
    data: list[Profile | Colleague]
    next: str | None


class UserQuery(PageQuery):
    details: bool = Field(False, description="For admins: whole profiles, and deactivated users too.")


@blueprint.get("/me")
@blueprint.output(Profile)
def me() -> Profile:
    """Read your profile"""
    return Profile.model_validate(caller())


@blueprint.patch("/me")
@blueprint.input(OwnChanges, arg_name="given")
@blueprint.output(ChangedProfile)
@blueprint.doc(responses={403: "A program's token cannot change the password or the address."})
def change_me(given: OwnChanges) -> ChangedProfile:
    """Change your profile"""
    _guard_own_login(caller().id, given)
    with transaction() as db:
        user = update_user(db, caller().id, given)
    return ChangedProfile.model_validate(user).model_copy(
        update={"token": login_token(user) if given.password else None}
    )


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
@blueprint.input(NewUser, arg_name="given")
@blueprint.output(Profile, 201)
@blueprint.doc(responses=_ADMINS_ONLY)
def create(given: NewUser) -> Profile:
    """Create a user"""
    _require_admin()
    with transaction() as db:
        user = create_user(db, given)
        welcome.dispatch(user.id)
    return Profile.model_validate(user)


@blueprint.patch("/users/<int:id>")
@blueprint.input(UserChanges, arg_name="given")
@blueprint.output(Profile)
@blueprint.doc(responses=_ADMINS_ONLY)
def change(id: int, given: UserChanges) -> Profile:
    """Change, promote or deactivate a user"""
    _require_admin()
    _guard_own_login(id, given)
    with transaction() as db:
        return Profile.model_validate(update_user(db, id, given))


def _require_admin() -> None:
    if not caller().admin:
        raise Forbidden("Only an admin may do this.")


def _guard_own_login(user_id: int, given: OwnChanges) -> None:
    """Or a leaked token could take the account over, and revoking it would not help."""
    if (
        user_id == caller().id
        and (given.password or given.email not in ("", caller().email))
        and is_programs(bearer_token())
    ):
        raise Forbidden("A program's token cannot change its user's password or address. Log in to do that.")
