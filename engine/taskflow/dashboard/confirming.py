"""Asking before a large action, on a page that says exactly what it will change."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from flask import abort, current_app, make_response, request
from itsdangerous import BadData, URLSafeSerializer

from taskflow.base.errors import BadInput
from taskflow.dashboard.forms import csrf_field, own_page
from taskflow.dashboard.pages import render


@dataclass(frozen=True)
class Question:
    #: With the count, as in "Forget 21 failed runs?".
    text: str
    button: str
    #: What was counted, in JSON's form. The action gets this back, and must change nothing else.
    counted: Any
    consequence: str = ""
    #: How they were chosen, by label.
    facts: Mapping[str, object] = field(default_factory=dict)
    #: The page to return to, unless it is the one that the form was posted from.
    back: str | None = None


def confirmed(ask: Callable[[], Question]) -> Any:
    """What the operator has agreed to: the question's `counted`.

    The first time, this ends the view with a page that asks. Its button posts the same fields to the same view.
    """
    signer = URLSafeSerializer(current_app.secret_key or "", salt=f"taskflow.confirmed {request.path}")
    if "confirmed" not in request.form:
        question = ask()
        fields = {name: value for name, value in request.values.items() if name != csrf_field()}
        fields |= {"back": own_page(question.back or fields.get("back")), "confirmed": signer.dumps(question.counted)}
        abort(make_response(render("taskflow/confirm.html", question=question, fields=fields)))
    try:
        return signer.loads(request.form["confirmed"])
    except BadData:
        raise BadInput("That confirmation is no longer valid, so nothing was changed. Ask again.") from None
