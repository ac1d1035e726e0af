"""The signed link to an export, which its mail carries."""

from datetime import timedelta

from sqlalchemy.orm import Session

from shared.errors import Unauthenticated
from shared.exports.tables import KEPT_DAYS, Export
from shared.users.tables import User
from shared.users.tokens import fingerprint, names, sign, verify
from taskflow import NotFound, clock

DOWNLOAD_LASTS = timedelta(days=2)
_GONE = "There is no such export any more: it has been deleted. Ask for a new export."


def download_token(user: User, export: Export) -> str:
    fingerprints = {"user": fingerprint(user), "row": fingerprint(export)}
    return sign("download", user, exp=clock.now() + DOWNLOAD_LASTS, export=export.id, **fingerprints)


def download_of(db: Session, secret: str) -> tuple[User, Export]:
    try:
        user, claims = verify(db, "download", secret, "link")
    except Unauthenticated as refusal:
        raise Unauthenticated(
            f"{refusal} An export is kept for {KEPT_DAYS} days: download it from your list, or ask for a new export. "
            "Both are under exports in the API reference, at /docs. If you cannot log in there, ask an admin."
        ) from None
    export = db.get(Export, claims["export"])
    if export is None or export.user_id != user.id or not names(claims.get("row"), export):
        raise NotFound(_GONE)
    # Without a fingerprint, its age still tells a link from an export that was asked for after it was mailed.
    if "row" not in claims and int((export.created_at + DOWNLOAD_LASTS).timestamp()) > claims["exp"]:
        raise NotFound(_GONE)
    return user, export
