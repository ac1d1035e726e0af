"""What a host that is no Flask app tells the dashboard's WSGI app of each request. It needs no Flask to do so."""

from collections.abc import Callable
from dataclasses import dataclass

#: The visit's key in the WSGI environment.
VISIT = "taskflow.visit"
#: As much as Django takes by default.
MAX_FORM_BYTES = 2_621_440


@dataclass(frozen=True)
class Proof:
    """The host's own defence against forged forms. The host checks it, and the dashboard only puts it in them."""

    field: str
    token: Callable[[], str]


@dataclass(frozen=True)
class Visit:
    #: Where the browser sees the dashboard, with any proxy's root path, and not quoted.
    prefix: str
    #: The rest of the path.
    page: str
    #: Raised in place of any page. None admits.
    refusal: Exception | None
    proof: Proof | None = None
    cookie: str = "taskflow_dashboard"


def is_static(page: str) -> bool:
    """Anyone gets these files, since the page that refuses needs them too. So nobody has to be asked."""
    return page.startswith("/static/")
