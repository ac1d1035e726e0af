from apiflask import EmptySchema
from pydantic import BaseModel, ConfigDict, Field

from api.admission import hashes_passwords
from api.credentials import bearer_token, client_address
from api.v1.base import Secret, api_blueprint
from api.v1.users import Profile
from shared.fields import Email, Password
from shared.settings import settings
from shared.users.accounts import Registration, create_user
from shared.users.login import allow_reset_request, log_in, registering, reset_password
from shared.users.tables import User
from shared.users.tokens import bearer_of, log_out, login_token
from taskflow import Forbidden
from taskflow.database import reading, transaction
from workers.jobs.password_reset import mail_reset_link
from workers.jobs.welcome import welcome

blueprint = api_blueprint("auth", needs_token=False)


class Forgotten(BaseModel):
    model_config = ConfigDict(extra="forbid")

    email: Email = Field(description="The account's address, in any letter case.")


class Login(Forgotten):
    password: Secret = Field(description="The account's password.")


class Reset(BaseModel):
    model_config = ConfigDict(extra="forbid")

    token: Secret = Field(description="What follows `token=` in the mailed link. It works once, for an hour.")
    password: Password = Field(description="The new one, of 8 to 1,000 characters.")


class LoggedIn(BaseModel):
    token: str = Field(description="Send it as `Authorization: Bearer TOKEN`. It lasts a day.")
    user: Profile


class Accepted(BaseModel):
    message: str


@blueprint.post("/auth/register")
@hashes_passwords
@blueprint.input(Registration, arg_name="given")
@blueprint.output(LoggedIn, 201)
@blueprint.doc(responses={403: "Registration is closed.", 429: "Too many addresses that were taken."})
def register(given: Registration) -> LoggedIn:
    """Create an account"""
    if settings().registration != "open":
        raise Forbidden("Registration is closed. An admin can create your account.")
    with registering(client_address()), transaction() as db:
        user = create_user(db, given)
        welcome.dispatch(user.id)
    return _logged_in(user)


@blueprint.post("/auth/login")
@hashes_passwords
@blueprint.input(Login, arg_name="given")
@blueprint.output(LoggedIn)
@blueprint.doc(responses={401: "The address or the password is wrong.", 429: "Too many tries."})
def login(given: Login) -> LoggedIn:
    """Get a token that lasts a day"""
    return _logged_in(log_in(given.email, given.password, client_address()))


@blueprint.post("/auth/logout")
@blueprint.output(EmptySchema, 204)
@blueprint.doc(responses={403: "A program's token is not a login."})
def logout() -> str:
    """End this login's token"""
    with reading() as db:
        bearer_of(db, bearer_token())
    log_out(bearer_token())
    return ""


@blueprint.post("/auth/forgot-password")
@blueprint.input(Forgotten, arg_name="given")
@blueprint.output(Accepted, 202)
@blueprint.doc(responses={429: "Too many tries."})
def forgot_password(given: Forgotten) -> Accepted:
    """Ask for a link that resets the password"""
    allow_reset_request(given.email, client_address())
    mail_reset_link.dispatch(given.email)
    return Accepted(message="If that address has an account, a link is on its way.")


@blueprint.post("/auth/reset-password")
@hashes_passwords
@blueprint.input(Reset, arg_name="given")
@blueprint.output(LoggedIn)
@blueprint.doc(responses={401: "The token is used, expired or forged."})
def reset(given: Reset) -> LoggedIn:
    """Set a new password, with the token from that link"""
    return _logged_in(reset_password(given.token, given.password))


def _logged_in(user: User) -> LoggedIn:
    return LoggedIn(token=login_token(user), user=Profile.model_validate(user))
