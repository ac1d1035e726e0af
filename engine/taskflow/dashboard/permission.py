"""Who may enter. Every host asks its own `may_operate` through this."""

import logging
from collections.abc import Callable
from typing import TypeVar

from taskflow.base.errors import Forbidden

OPERATORS_ONLY = "This is for operators only."
R = TypeVar("R")
log = logging.getLogger(__name__)


def check_permission(ask: Callable[[], object] | None, responses: type[R]) -> R | None:
    """None admits, and `Forbidden` refuses. One of the host's `responses`, such as a redirect, is sent instead."""
    if ask is None:
        raise Forbidden("The dashboard opens for no one, because the app has given TaskFlow no `may_operate`.")
    try:
        answer = ask()
    except AttributeError as error:
        log.info("may_operate found no such attribute, as for a visitor who is not logged in: %s", error)
        answer = False
    if isinstance(answer, responses):
        return answer
    # Much is true by accident: an anonymous user, a method that was not called, a view's pair of a text and a status.
    if answer is not None and type(answer) not in (bool, int):
        raise Forbidden(f"`may_operate` must return True or False, not a {answer.__class__.__name__}.")
    if answer != 1:
        raise Forbidden(OPERATORS_ONLY)
    return None
