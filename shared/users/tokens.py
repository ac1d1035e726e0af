"""Signed tokens: for logins, programs, and the links in mail. Each purpose has its own key.

A restored backup gives ids out again, so a token names each of its rows by a fingerprint as well as by id.
The first release's tokens have no fingerprints. They open only its rows, which are those without a nonce.
"""

import hashlib
from collections.abc import Collection
from datetime import UTC, datetime, timedelta
from typing import Any, Literal, NamedTuple, Protocol

import jwt
from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from shared.errors import Unauthenticated
from shared.settings import settings
from shared.users.sessions import end_login, has_ended, start_login
from shared.users.tables import Token, User
from taskflow import Forbidden, NotFound, Refused, clock
from taskflow.hosting.keys import subkey, subkeys

API, METRICS, RUNS = SCOPES = ("api", "metrics", "runs")
LOGIN_LASTS = timedelta(days=1)
RESET_LASTS = timedelta(hours=1)

Claims = dict[str, Any]
#: The field of a user that an unsubscribe link turns off.
Subscription = Literal["reminders", "assignment_mail"]


class Named(Protocol):
    """A row that a token can name."""

    @property
    def nonce(self) -> str | None: ...

    @property
    def created_at(self) -> datetime: ...


class Bearer(NamedTuple):
    user: User
    scope: str
    #: Of a program's token. None for a login.
    token_id: int | None

    @property
    def is_program(self) -> bool:
        return self.token_id is not None


def login_token(user: User) -> str:
    """Start a login, which lasts a day or until `log_out`."""
    expires_at = clock.now() + LOGIN_LASTS
    return sign("bearer", user, exp=expires_at, sid=start_login(expires_at), user=fingerprint(user))


def log_out(secret: str) -> None:
    """End this login, and no other. A token that is expired or forged has nothing to end."""
    try:
        claims = _decode("bearer", secret, "token")
    except Unauthenticated:
        return
    if "jti" in claims:
        raise Forbidden("A program's token is not a login. End it with `taskflow tokens:revoke`.")
    end_login(_login_key(claims), datetime.fromtimestamp(claims["exp"], UTC))


def create_token(db: Session, user: User, scope: str = API, label: str | None = None) -> tuple[Token, str]:
    """A program's token, which lasts until it is revoked. Returns its row and its secret."""
    if not user.active or (scope != API and not user.admin):
        raise Refused(f"{user.email} must be an active {'user' if scope == API else 'admin'} to have this token.")
    token = Token(user_id=user.id, scope=scope, label=label)
    db.add(token)
    db.flush()
    return token, sign("bearer", user, jti=str(token.id), row=fingerprint(token))


def list_tokens(db: Session) -> list[tuple[Token, str]]:
    return [(token, email) for token, email in db.execute(select(Token, User.email).join(User).order_by(Token.id))]


def revoke_token(db: Session, token_id: int) -> None:
    if db.scalar(delete(Token).where(Token.id == token_id).returning(Token.id)) is None:
        raise NotFound(f"There is no token {token_id}.")


def bearer_of(db: Session, secret: str, scopes: Collection[str] = (API,)) -> Bearer:
    user, claims = verify(db, "bearer", secret, "token")
    scope = _programs_scope(db, user, claims) if "jti" in claims else _logins_scope(db, claims)
    if scope not in scopes:
        raise Unauthenticated(f"The token is only good for /{scope}.")
    return Bearer(user, scope, int(claims["jti"]) if "jti" in claims else None)


def reset_token(user: User) -> str:
    """Single-use, because using it changes the stamp that it names."""
    return sign("reset", user, exp=clock.now() + RESET_LASTS, email=user.email, user=fingerprint(user))


def user_to_reset(db: Session, secret: str, *, lock: bool = False) -> User:
    user, claims = verify(db, "reset", secret, "link", lock=lock)
    if claims["email"] != user.email:
        raise Unauthenticated("The link was sent to an address that the user no longer has.")
    return user


def address_of_reset(secret: str) -> str:
    """Where a link that has not expired was sent, whether or not it has been used."""
    return str(_decode("reset", secret, "link")["email"])


def unsubscribe_token(user: User, of: Subscription = "reminders") -> str:
    return jwt.encode({"sub": str(user.id), "user": fingerprint(user), "of": of}, subkey("unsubscribe"), "HS256")


def unsubscribe_link(user: User, of: Subscription) -> str:
    return f"{settings().app_url}/unsubscribe?token={unsubscribe_token(user, of)}"


def unsubscriber(db: Session, secret: str) -> tuple[User, Subscription]:
    """The link in an old mail must keep working, so it outlives passwords and keys."""
    for key in subkeys("unsubscribe"):
        try:
            claims = jwt.decode(secret, key, ["HS256"])
        except jwt.InvalidTokenError:
            continue
        user = db.get(User, int(claims["sub"]))
        if user is None or not names(claims.get("user"), user):
            raise Unauthenticated("The link is no longer valid: its user is gone, or has a new address.")
        return user, claims.get("of", "reminders")
    raise Unauthenticated("The link is not valid. Was all of it copied?")


def _programs_scope(db: Session, user: User, claims: Claims) -> str:
    token = db.get(Token, int(claims["jti"]))
    if token is None or token.user_id != user.id or not names(claims.get("row"), token):
        raise Unauthenticated("The token has been revoked.")
    return token.scope


def _logins_scope(db: Session, claims: Claims) -> str:
    ended = has_ended(db, _login_key(claims))
    # The first release recorded no logins. A later one without its record is newer than a restored backup,
    # which cannot know whether it was logged out.
    if ended or (ended is None and "sid" in claims):
        raise Unauthenticated("The token's login has ended. Log in again.")
    return API


def _login_key(claims: Claims) -> str:
    # From the claims, not the text, since one token can be spelled in several ways.
    return str(claims.get("sid") or f"{claims['sub']} {claims['stamp']} {claims['exp']}")


def fingerprint(row: Named) -> str:
    address = row.email if isinstance(row, User) else ""
    return hashlib.sha256(f"{row.nonce} {row.created_at.astimezone(UTC)} {address}".encode()).hexdigest()[:24]


def names(claimed: str | None, row: Named) -> bool:
    return row.nonce is None if claimed is None else claimed == fingerprint(row)


def sign(purpose: str, holder: User, **claims: Any) -> str:
    return jwt.encode({"sub": str(holder.id), "stamp": holder.stamp, **claims}, subkey(purpose), "HS256")


def _decode(purpose: str, secret: str, noun: str) -> Claims:
    try:
        return jwt.decode(secret, subkey(purpose), ["HS256"])
    except jwt.ExpiredSignatureError:
        raise Unauthenticated(f"The {noun} has expired.") from None
    except jwt.InvalidTokenError:
        raise Unauthenticated(f"The {noun} is not valid: it is malformed, or was not signed here.") from None


def verify(db: Session, purpose: str, secret: str, noun: str, *, lock: bool = False) -> tuple[User, Claims]:
    claims = _decode(purpose, secret, noun)
    user = db.get(User, int(claims["sub"]), with_for_update={"key_share": True} if lock else None)
    if user is None or not user.active:
        raise Unauthenticated(f"The {noun} belongs to a user who has been deactivated.")
    if claims["stamp"] != user.stamp:
        raise Unauthenticated(f"The {noun} is no longer valid: the password has been changed since.")
    # A program's token is neither mailed nor got with an address, so it outlives one.
    if "jti" not in claims and not names(claims.get("user"), user):
        raise Unauthenticated(f"The {noun} is no longer valid: the address has been changed since.")
    return user, claims
