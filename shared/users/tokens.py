"""Signed tokens: for logins, programs, and the links in mail. Each purpose has its own key."""

from collections.abc import Collection
from datetime import timedelta
from typing import Any

import jwt
from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from shared import clock
from shared.errors import NotFound, Refused, Unauthenticated
from shared.keys import subkey, subkeys
from shared.users.tables import Token, User

API, METRICS = "api", "metrics"
LOGIN_LASTS = timedelta(days=1)
RESET_LASTS = timedelta(hours=1)
DOWNLOAD_LASTS = timedelta(days=2)


def login_token(user: User) -> str:
    return _sign("bearer", user, LOGIN_LASTS)


def create_token(db: Session, user: User, scope: str = API, label: str | None = None) -> tuple[Token, str]:
    """A program's token, which lasts until it is revoked. Returns its row and its secret."""
    if not user.active or (scope == METRICS and not user.admin):
        raise Refused(f"{user.email} must be an active {'admin' if scope == METRICS else 'user'} to have this token.")
    token = Token(user_id=user.id, scope=scope, label=label)
    db.add(token)
    db.flush()
    return token, _sign("bearer", user, None, jti=str(token.id))


def list_tokens(db: Session) -> list[tuple[Token, str]]:
    return [(token, email) for token, email in db.execute(select(Token, User.email).join(User).order_by(Token.id))]


def revoke_token(db: Session, token_id: int) -> None:
    if db.scalar(delete(Token).where(Token.id == token_id).returning(Token.id)) is None:
        raise NotFound(f"There is no token {token_id}.")


def bearer_of(db: Session, secret: str, scopes: Collection[str] = (API,)) -> User:
    user, claims = _verify(db, "bearer", secret, "token")
    scope = db.scalar(select(Token.scope).where(Token.id == int(claims["jti"]))) if "jti" in claims else API
    if scope is None:
        raise Unauthenticated("The token has been revoked.")
    if scope not in scopes:
        raise Unauthenticated(f"The token is only good for /{scope}.")
    return user


def is_programs(secret: str) -> bool:
    """Of a token that has been verified."""
    return "jti" in jwt.decode(secret, options={"verify_signature": False})


def reset_token(user: User) -> str:
    """Single-use, because using it changes the stamp that it names."""
    return _sign("reset", user, RESET_LASTS, email=user.email)


def user_to_reset(db: Session, secret: str) -> User:
    user, claims = _verify(db, "reset", secret, "link", lock=True)
    if claims["email"] != user.email:
        raise Unauthenticated("The link was sent to an address that the user no longer has.")
    return user


def download_token(user: User, export_id: int) -> str:
    return _sign("download", user, DOWNLOAD_LASTS, export=export_id)


def download_of(db: Session, secret: str) -> tuple[User, int]:
    user, claims = _verify(db, "download", secret, "link")
    return user, claims["export"]


def unsubscribe_token(user: User) -> str:
    return jwt.encode({"sub": str(user.id)}, subkey("unsubscribe"), "HS256")


def unsubscriber(secret: str) -> int:
    """The link in an old mail must keep working, so it outlives passwords and keys."""
    for key in subkeys("unsubscribe"):
        try:
            return int(jwt.decode(secret, key, ["HS256"])["sub"])
        except jwt.InvalidTokenError:
            continue
    raise Unauthenticated("The link is not valid. Was all of it copied?")


def _sign(purpose: str, user: User, lasts: timedelta | None, **claims: Any) -> str:
    expiry = {"exp": clock.now() + lasts} if lasts else {}
    return jwt.encode({"sub": str(user.id), "stamp": user.stamp, **expiry, **claims}, subkey(purpose), "HS256")


def _verify(db: Session, purpose: str, secret: str, noun: str, *, lock: bool = False) -> tuple[User, dict[str, Any]]:
    try:
        claims = jwt.decode(secret, subkey(purpose), ["HS256"])
    except jwt.ExpiredSignatureError:
        raise Unauthenticated(f"The {noun} has expired.") from None
    except jwt.InvalidTokenError:
        raise Unauthenticated(f"The {noun} is not valid: it is malformed, or was not signed here.") from None
    user = db.get(User, int(claims["sub"]), with_for_update={"key_share": True} if lock else None)
    if user is None or not user.active:
        raise Unauthenticated(f"The {noun} belongs to a user who has been deactivated.")
    if claims["stamp"] != user.stamp:
        raise Unauthenticated(f"The {noun} is no longer valid: the password has been changed since.")
    return user, claims
