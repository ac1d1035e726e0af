"""Where the links in mail lead. Each carries its own signed token, and a GET changes nothing."""

from apiflask import APIBlueprint
from flask import Response, g, render_template, request

from api.downloads import download
from shared.exports.links import download_of
from shared.users.accounts import OwnChanges
from shared.users.tokens import unsubscriber
from taskflow.database import reading, transaction
from workers.jobs.remind import update_user_and_reminders

blueprint = APIBlueprint("links", __name__, enable_openapi=False)


@blueprint.get("/download")
def download_by_link() -> Response:
    g.next_step = ("Open your exports in the API reference", "/docs#/Exports")  # for the page of any refusal
    with reading() as db:
        owner, export = download_of(db, _token())
    return download(export, owner)


@blueprint.get("/unsubscribe")
def ask_to_unsubscribe() -> str:
    with reading() as db:
        user, subscription = unsubscriber(db, _token())
    return render_template("pages/unsubscribe.html", user=user, subscription=subscription)


@blueprint.post("/unsubscribe")
def unsubscribe() -> str:
    undo = "undo" in request.form
    with transaction() as db:
        user, subscription = unsubscriber(db, _token())
        user = update_user_and_reminders(db, user.id, OwnChanges.model_validate({subscription: undo}))
    return render_template("pages/unsubscribe.html", user=user, subscription=subscription, undone=undo)


@blueprint.get("/")
def home() -> str:
    return render_template("pages/home.html")


def _token() -> str:
    return request.args.get("token", "").strip()
