"""The dashboard's WSGI app as a view, behind Django's login and CSRF."""

import inspect
import os
import sys
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from io import BytesIO
from typing import Any
from urllib.parse import quote, urlencode
from wsgiref.types import WSGIEnvironment

from asgiref.sync import async_to_sync
from django.conf import global_settings, settings
from django.contrib.auth.decorators import login_not_required
from django.core.exceptions import ImproperlyConfigured
from django.db import transaction
from django.http import HttpRequest, HttpResponse, HttpResponseBase
from django.middleware.csrf import get_token
from django.shortcuts import resolve_url
from django.urls import NoReverseMatch, is_valid_path, reverse
from django.utils.cache import add_never_cache_headers
from django.utils.functional import lazy
from django.utils.module_loading import import_string
from django.views.decorators.csrf import csrf_protect

from taskflow.base.errors import Forbidden
from taskflow.dashboard.permission import OPERATORS_ONLY, check_permission
from taskflow.dashboard.visits import Proof, Visit, is_static

SETTING = "TASKFLOW_MAY_OPERATE"
_CSRF_FIELD = "csrfmiddlewaretoken"
View = Callable[..., HttpResponseBase]


def _dashboard(request: HttpRequest, taskflow_page: str = "", **_of_the_prefix: object) -> HttpResponseBase:
    prefix = request.META.get("SCRIPT_NAME", "").rstrip("/") + request.path_info.removesuffix(taskflow_page)
    page = f"/{taskflow_page}"
    visit = partial(Visit, prefix, page, proof=Proof(_CSRF_FIELD, partial(get_token, request)))
    if is_static(page):
        return _serve(request, visit(Forbidden(OPERATORS_ONLY)))
    try:
        instead = check_permission(partial(_ask, _may_operate(), request), HttpResponseBase)
    except Forbidden as refusal:
        response = _to_login(request, prefix) or _serve(request, visit(refusal))
    else:
        response = _serve(request, visit(None)) if instead is None else instead
    add_never_cache_headers(response)  # or a cache of the whole site could show one visitor's answer to the next
    return response


def _may_operate() -> Callable[[HttpRequest], object]:
    given = getattr(settings, SETTING, None)
    if given is None:
        given = os.environ.get(SETTING, "").strip() or _is_superuser
    try:
        found = import_string(given) if isinstance(given, str) else given
    except ImportError as error:
        raise ImproperlyConfigured(f"{SETTING} names {given!r}, which cannot be imported: {error}") from error
    if not callable(found):
        raise ImproperlyConfigured(f"{SETTING} must be a function of the request, or its dotted path.")
    return found


def _is_superuser(request: Any) -> object:
    return request.user.is_active and request.user.is_superuser


def _ask(may_operate: Callable[[HttpRequest], object], request: HttpRequest) -> object:
    answer = may_operate(request)
    return async_to_sync(_awaited)(answer) if inspect.isawaitable(answer) else answer


async def _awaited(answer: Awaitable[object]) -> object:
    return await answer


def _to_login(request: HttpRequest, prefix: str) -> HttpResponseBase | None:
    """None if logging in would not help."""
    if not hasattr(request, "user") or request.user.is_authenticated or not (login := _login_url()):
        return None
    from django.contrib.auth.views import redirect_to_login  # it needs the auth app, which a project may lack

    # A form's address is no page to come back to.
    return redirect_to_login(request.get_full_path() if request.method == "GET" else quote(prefix), login)


def _login_url() -> str | None:
    """Django's default names a page that many projects do not have."""
    if settings.LOGIN_URL != global_settings.LOGIN_URL or is_valid_path(str(settings.LOGIN_URL)):
        return resolve_url(settings.LOGIN_URL)
    for name in ("login", "admin:login"):
        with suppress(NoReverseMatch):
            return reverse(name)
    return None


def _serve(request: HttpRequest, visit: Visit) -> HttpResponseBase:
    # Not before now, since every command and worker loads the URLs, and Flask is slow to import.
    from werkzeug.test import run_wsgi_app

    from taskflow.dashboard.wsgi import serve

    body, status, headers = run_wsgi_app(partial(serve, visit), _environ(request), buffered=True)
    response = HttpResponse(b"".join(body), status=int(status.split()[0]))
    for name, value in headers:
        if name == "Set-Cookie":
            response.cookies.load(value)
        else:
            response[name] = value
    return response


def _environ(request: HttpRequest) -> WSGIEnvironment:
    """Django has read the body for its token, so the form is written anew. Under ASGI there is no WSGI to pass on."""
    form = urlencode([each for each in request.POST.lists() if each[0] != _CSRF_FIELD], doseq=True).encode()
    headers = {name: value for name, value in request.META.items() if name.startswith("HTTP_")}
    headers.pop("HTTP_TRANSFER_ENCODING", None)
    return headers | {
        "REQUEST_METHOD": request.method,
        "HTTP_HOST": request.get_host(),
        "QUERY_STRING": request.GET.urlencode(),
        "CONTENT_TYPE": "application/x-www-form-urlencoded",
        "CONTENT_LENGTH": str(len(form)),
        "wsgi.input": BytesIO(form),
        "wsgi.errors": sys.stderr,
        "wsgi.url_scheme": request.scheme,
    }


def _view() -> View:
    view: View = csrf_protect(_dashboard)
    # Each action commits by itself. On SQLite, it would wait for the lock of a transaction around it.
    for alias in settings.DATABASES:
        view = transaction.non_atomic_requests(alias)(view)
    return view


#: Where LoginRequiredMiddleware is installed, it has its say first, and leads to the same login.
for_people = _view()
for_people.login_url = lazy(lambda: _login_url() or global_settings.LOGIN_URL, str)()  # type: ignore[attr-defined]
#: Prometheus cannot log in, so `may_operate` alone guards the metrics.
for_programs = login_not_required(_view())
