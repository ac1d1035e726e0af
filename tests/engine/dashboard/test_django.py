"""The dashboard in a Django project."""

from functools import partial
from types import ModuleType, SimpleNamespace
from urllib.parse import unquote, urlencode

import pytest
from asgiref.sync import async_to_sync
from django.apps import apps
from django.core.exceptions import ImproperlyConfigured, PermissionDenied
from django.db import connection, connections
from django.http import HttpResponse
from django.test import AsyncClient, Client, override_settings
from django.urls import include, path

from taskflow.hosting import settings
from taskflow.hosting.current import dashboard_link
from tests.support.dashboards import HTML, addresses, form_of
from tests.support.django_project import database_of, in_this_process
from tests.support.ledger import run

SESSIONS = "django.contrib.sessions.middleware.SessionMiddleware"
COMMON = "django.middleware.common.CommonMiddleware"
CSRF = "django.middleware.csrf.CsrfViewMiddleware"
AUTH = "django.contrib.auth.middleware.AuthenticationMiddleware"
LOGIN_REQUIRED = "django.contrib.auth.middleware.LoginRequiredMiddleware"
USUAL = [SESSIONS, COMMON, CSRF, AUTH]
FORM = "application/x-www-form-urlencoded"
ADMIN = path("admin/", include(([path("login/", HttpResponse, name="login")], "admin")))


def urls(*others, at="ops/"):
    module = ModuleType("urls")
    module.urlpatterns = [path(at, include("taskflow.django.urls")), *others]
    return module


@pytest.fixture(autouse=True)
def project(failed):
    database = database_of("storage/taskflow.db", ATOMIC_REQUESTS=True)
    with in_this_process(database, TASKFLOW_KEY=settings().app_key, ALLOWED_HOSTS=["testserver"], MIDDLEWARE=USUAL):
        with connection.schema_editor() as editor:
            for name in ("contenttypes.ContentType", "auth.Permission", "auth.Group", "auth.User", "sessions.Session"):
                editor.create_model(apps.get_model(name))
        with override_settings(ROOT_URLCONF=urls(ADMIN)):
            yield


def visitor(kind=Client, **user):
    """Anonymous, unless something is said of the user. Its `get` and `post` are plain calls under ASGI too."""
    client = kind(enforce_csrf_checks=True)
    if user:
        client.force_login(apps.get_model("auth.User").objects.create(username=str(user), **user))
    if kind is Client:
        return client

    async def call(method, *arguments, **options):
        return await getattr(client, method)(*arguments, **options)

    return SimpleNamespace(get=partial(async_to_sync(call), "get"), post=partial(async_to_sync(call), "post"))


def retry(client, page):
    action, fields = form_of(client.get(page).text, "/retry")
    return client.post(action, urlencode(fields), content_type=FORM)


@pytest.mark.parametrize("kind", [Client, AsyncClient])
@pytest.mark.parametrize(
    "chosen",
    [
        {"MIDDLEWARE": [*USUAL, LOGIN_REQUIRED]},
        {"MIDDLEWARE": [SESSIONS, AUTH]},
        {"CSRF_USE_SESSIONS": True},
        {"MIDDLEWARE": [SESSIONS, AUTH], "CSRF_USE_SESSIONS": True},
    ],
)
def test_form_needs_djangos_token(failed, kind, chosen):
    with override_settings(**chosen):
        client = visitor(kind, is_superuser=True)
        action, fields = form_of(client.get(f"/ops/runs/{failed}").text, "/retry")
        assert set(fields) == {"csrfmiddlewaretoken", "back", "ended_by"}
        for token in ("", "x" * 64):
            assert client.post(action, fields | {"csrfmiddlewaretoken": token}).status_code == 403
        assert run(failed).state == "failed"

        posted = client.post(action, urlencode(fields), content_type=FORM)
        assert "Retried" in client.get(posted["Location"]).text
        assert "Retried" not in client.get(posted["Location"]).text
    assert run(failed).state == "queued"


def test_large_action_is_confirmed_even_in_a_form_that_django_has_streamed(failed):
    client = visitor(is_superuser=True)
    action, fields = form_of(client.get("/ops/runs/retry?state=failed").text, "/retry")
    client.post(action, fields)  # as multipart
    assert run(failed).state == "queued"


@pytest.mark.parametrize(
    ("at", "root", "prefix"), [("", "", ""), ("büro/<shop>/", "", "/büro/north"), ("jobs/", "/site", "/site/jobs")]
)
def test_every_link_and_form_works_wherever_it_is_included(failed, at, root, prefix):
    class BehindProxy(Client):
        def generic(self, method, path, *others, **options):
            assert unquote(path).startswith(f"{prefix}/")
            return super().generic(method, path.removeprefix(root), *others, SCRIPT_NAME=root, **options)

    with override_settings(ROOT_URLCONF=urls(at=at), TASKFLOW_MAY_OPERATE=lambda request: True):
        client, page = BehindProxy(enforce_csrf_checks=True), f"{prefix}/runs/{failed}"
        links = {each for each in addresses(client.get(f"{page}/").text) if not each.endswith(("/retry", "/forget"))}
        assert {f"{prefix}/", f"{prefix}/static/ops.js"} <= set(map(unquote, links))
        assert {client.get(each).status_code for each in (*links, f"{prefix}/metrics")} == {200}
        assert client.get(f"{prefix}/nothing").status_code == 404
        assert unquote(retry(client, page)["Location"]).rstrip("?") == page
        assert unquote(client.cookies["taskflow_dashboard"]["path"]) == (prefix or "/")


def test_alerts_link_to_where_it_is_included():
    with override_settings(ROOT_URLCONF=urls(at="staff/jobs/")):
        assert dashboard_link("/failures") == "/staff/jobs/failures"
        assert "<title>Overview" in visitor(is_superuser=True).get(dashboard_link(), follow=True).text


def test_only_active_superusers_enter_by_default():
    refused = visitor(is_staff=True).get("/ops/", headers=HTML)
    assert (refused.status_code, "for operators only" in refused.text) == (403, True)
    with override_settings(AUTHENTICATION_BACKENDS=["django.contrib.auth.backends.AllowAllUsersModelBackend"]):
        assert visitor(is_superuser=True, is_active=False).get("/ops/metrics").status_code == 403
    assert visitor().get("/ops/metrics").status_code == 302
    assert visitor().get("/ops/static/style.css").status_code == 200
    assert visitor().get("/ops/static/../metrics").status_code == 404
    with override_settings(MIDDLEWARE=[]):
        assert visitor().get("/ops/").status_code == 403


@pytest.mark.parametrize("middleware", [USUAL, [*USUAL, LOGIN_REQUIRED]])
@pytest.mark.parametrize(
    ("others", "chosen", "login"),
    [
        ([ADMIN], {}, "/admin/login/"),
        ([ADMIN, path("accounts/login/", HttpResponse)], {}, "/accounts/login/"),
        ([ADMIN, path("enter/", HttpResponse, name="login")], {}, "/enter/"),
        ([ADMIN, path("enter/", HttpResponse, name="enter")], {"LOGIN_URL": "enter"}, "/enter/"),
    ],
)
def test_anonymous_visitor_is_sent_to_the_login_that_exists(middleware, others, chosen, login):
    with override_settings(ROOT_URLCONF=urls(*others), MIDDLEWARE=middleware, **chosen):
        assert visitor().get("/ops/runs?state=failed")["Location"] == f"{login}?next=/ops/runs%3Fstate%3Dfailed"


def test_with_no_login_an_anonymous_visitor_is_refused():
    with override_settings(ROOT_URLCONF=urls()):
        assert visitor().get("/ops/").status_code == 403


def test_form_sent_after_the_login_has_ended_does_nothing(failed):
    client = visitor(is_superuser=True)
    action, fields = form_of(client.get(f"/ops/runs/{failed}").text, "/retry")
    del client.cookies["sessionid"]
    assert client.post(action, fields)["Location"] == "/admin/login/?next=/ops/"
    assert run(failed).state == "failed"


async def is_staff(request):
    return (await request.auser()).is_staff


def denies(request):
    raise PermissionDenied


@pytest.mark.parametrize(
    ("may_operate", "status"),
    [
        (lambda request: request.user.is_staff, 200),
        (is_staff, 200),
        ("builtins.bool", 200),
        (lambda request: False, 403),
        (lambda request: request.user, 403),
        (lambda request: request.user.profile.is_operator, 403),
        (denies, 403),
        (lambda request: HttpResponse(status=418), 418),
    ],
)
def test_may_operate_decides_in_place_of_the_default(may_operate, status):
    with override_settings(TASKFLOW_MAY_OPERATE=may_operate):
        assert visitor(is_staff=True, is_superuser=status != 200).get("/ops/runs").status_code == status


@pytest.mark.parametrize("given", ["shop.nowhere", "", True, False])
def test_may_operate_that_is_no_function_is_named(given):
    with override_settings(TASKFLOW_MAY_OPERATE=given), pytest.raises(ImproperlyConfigured, match="MAY_OPERATE"):
        visitor(is_superuser=True).get("/ops/")


def has_token(request):
    return request.headers.get("Authorization") == "Bearer right"


def test_scraper_needs_no_login_where_all_pages_do():
    with override_settings(MIDDLEWARE=[*USUAL, LOGIN_REQUIRED], TASKFLOW_MAY_OPERATE=has_token):
        assert "# TYPE taskflow_" in visitor().get("/ops/metrics", headers={"Authorization": "Bearer right"}).text
        assert visitor().get("/ops/metrics").status_code == 302
        assert visitor().get("/ops/runs", headers={"Authorization": "Bearer right"}).status_code == 302


def test_cache_of_the_whole_site_keeps_no_page():
    update, fetch = (f"django.middleware.cache.{each}CacheMiddleware" for each in ("Update", "FetchFrom"))
    with override_settings(MIDDLEWARE=[update, fetch], TASKFLOW_MAY_OPERATE=has_token):
        assert visitor().get("/ops/metrics", headers={"Authorization": "Bearer right"}).status_code == 200
        assert visitor().get("/ops/metrics").status_code == 403


def test_atomic_requests_does_not_wrap_it():
    with override_settings(TASKFLOW_MAY_OPERATE=lambda request: not connections["default"].in_atomic_block):
        assert visitor().get("/ops/").status_code == 200
