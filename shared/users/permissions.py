"""What a token alone may not do, because it would give access that outlives the token."""

from shared.errors import Invalid, Unauthenticated
from shared.users.accounts import NewUser, OwnChanges
from shared.users.tables import User
from taskflow import Forbidden


def allow_program_to_create(given: NewUser) -> None:
    if given.admin:
        raise Forbidden("A program's token cannot make an admin. Log in to do that.")


def allow_program_to_change(user: User, given: OwnChanges) -> None:
    changed = given.differences_from(user)
    if changed & {"email", "password"}:
        raise Forbidden("A program's token cannot change anyone's password or address. Log in to do that.")
    if "admin" in changed or (user.admin and "active" in changed):
        raise Forbidden("A program's token cannot make, restore or remove an admin. Log in to do that.")


def allow_login_to_change(user: User, given: OwnChanges, *, caller: User, confirmed: bool) -> None:
    """`confirmed` is whether the request held the password of `caller`, as that was when the request began."""
    if not given.differences_from(user) & {"email", "password"}:
        return
    if user.id != caller.id:
        # The caller's password would prove nothing: a borrowed login can make an admin whose password it knows.
        if user.admin or user.was_admin:
            raise Forbidden(
                "Only its owner can change the address or password of an account that is or was an admin's. "
                "They can ask for a reset link, or an operator can run `taskflow users:update`."
            )
        return
    if not confirmed:
        raise Invalid("current_password", "It is required to change your own address or password.")
    if (user.stamp, user.nonce) != (caller.stamp, caller.nonce):
        raise Unauthenticated("The token is no longer valid: the password or the address has been changed since.")
