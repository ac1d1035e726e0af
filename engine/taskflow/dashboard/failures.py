from flask import Blueprint

from taskflow.dashboard.pages import render
from taskflow.database import reading
from taskflow.monitoring.summaries import failure_groups

blueprint = Blueprint("failures", __name__)
GROUPS = 100


@blueprint.get("/failures")
def index() -> str:
    with reading() as db:
        groups = failure_groups(db, limit=GROUPS + 1)
    return render("taskflow/failures.html", groups=groups[:GROUPS], more=len(groups) > GROUPS)
