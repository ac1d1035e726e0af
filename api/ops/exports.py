from collections.abc import Sequence

from flask import Blueprint, url_for
from sqlalchemy import select
from sqlalchemy.orm import Session

from shared.exports.access import percent_done
from shared.exports.stuck import list_for_operators
from shared.exports.tables import PENDING, Export
from shared.users.tables import User
from taskflow.dashboard import page_cursor, render
from taskflow.database import reading
from taskflow.history import get_runs

blueprint = Blueprint("exports", __name__)
PAGE = 50


@blueprint.get("/exports")
def index() -> str:
    with reading() as db:
        stuck, others = list_for_operators(db, before=page_cursor(), limit=PAGE + 1)
        owners = select(User.id, User.name).where(User.id.in_({each.user_id for each in stuck + others}))
        return render(
            "ops/exports.html",
            stuck=stuck,
            others=others[:PAGE],
            waits=_waits(db, stuck + others),
            owners=dict(db.execute(owners).all()),
            percent=percent_done(db, stuck + others),
            more=len(others) > PAGE and url_for(".index", before=others[PAGE - 1].id),
        )


def _waits(db: Session, exports: Sequence[Export]) -> dict[int, str]:
    """By export id, what each pending one waits for. One that is being written has no entry, but a progress."""
    pending = [each for each in exports if each.status == PENDING]
    runs = get_runs(db, [each.run_id for each in pending if each.run_id])
    reasons = {run.id: run.reason for run in runs if not run.finished_at}
    found = {
        each.id: reasons.get(each.run_id or 0, "It has no live run, so nothing will finish it.") for each in pending
    }
    return {export_id: reason for export_id, reason in found.items() if reason}
