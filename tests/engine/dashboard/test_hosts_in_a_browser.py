"""A failed run is retried through its form, in each host that mounts the dashboard's WSGI app."""

import threading
from contextlib import contextmanager

import uvicorn
from fastapi import FastAPI

from taskflow.dashboard.asgi import asgi_app
from taskflow.hosting import settings
from tests.support.dashboards import retry_in_browser, start_dashboard
from tests.support.django_project import APPS, database_of, write_project
from tests.support.ledger import run
from tests.support.waiting import free_port, port_answers, wait_for

WITH_THE_ADMIN = {
    "ROOT_URLCONF": "shop.urls",
    "ALLOWED_HOSTS": ["127.0.0.1"],
    "STATIC_URL": "/static/",
    "PASSWORD_HASHERS": ["django.contrib.auth.hashers.MD5PasswordHasher"],
    "INSTALLED_APPS": [*APPS, "django.contrib.admin"],
    "TEMPLATES": [{"BACKEND": "django.template.backends.django.DjangoTemplates", "APP_DIRS": True}],
    "MIDDLEWARE": [
        "django.contrib.sessions.middleware.SessionMiddleware",
        "django.middleware.common.CommonMiddleware",
        "django.middleware.csrf.CsrfViewMiddleware",
        "django.contrib.auth.middleware.AuthenticationMiddleware",
    ],
}
FILES = {
    "shop/urls.py": """
        from django.contrib import admin
        from django.urls import include, path

        urlpatterns = [path("admin/", admin.site.urls), path("ops/", include("taskflow.django.urls"))]
    """,
    "serve.py": """
        import sys, django
        from django.core.management import call_command

        django.setup()
        import shop.urls
        from django.contrib.auth.models import User

        assert "flask" not in sys.modules
        call_command("migrate", verbosity=0)
        User.objects.create_superuser("ada", password="her own")
        call_command("runserver", sys.argv[1], use_reloader=False, skip_checks=True)
    """,
}


@contextmanager
def served(app):
    server = uvicorn.Server(uvicorn.Config(app, host="127.0.0.1", port=0, log_config=None))
    thread = threading.Thread(target=server.run)
    thread.start()
    try:
        wait_for(lambda: server.started)
        yield f"http://127.0.0.1:{server.servers[0].sockets[0].getsockname()[1]}"
    finally:
        server.should_exit = True
        thread.join()


def test_in_fastapi(chromium, failed):
    app = FastAPI()
    app.mount("/ops", asgi_app(lambda request: True))
    with served(app) as url, chromium.new_context() as context:
        (page := context.new_page()).goto(f"{url}/ops")
        retry_in_browser(page, failed)
    assert run(failed).state == "queued"


def test_behind_the_commands_token(chromium, site, failed):
    _, url = start_dashboard(site)
    with chromium.new_context() as context:
        (page := context.new_page()).goto(url)
        assert page.url == url.partition("?")[0]
        assert page.evaluate("document.cookie") == ""
        retry_in_browser(page, failed)
    assert run(failed).state == "queued"


def test_in_django_through_the_admins_login(chromium, site, failed):
    database = database_of("storage/taskflow.db", ATOMIC_REQUESTS=True)
    variables = write_project(database, FILES, TASKFLOW_KEY=settings().app_key, **WITH_THE_ADMIN)
    port = free_port()
    server = site.start("python", "serve.py", f"127.0.0.1:{port}", DJANGO_SETTINGS_MODULE="shop.settings", **variables)
    wait_for(lambda: port_answers(port) or server.poll() is not None)
    with chromium.new_context() as context:
        (page := context.new_page()).goto(f"http://127.0.0.1:{port}/ops")
        page.get_by_label("Username").fill("ada")
        page.get_by_label("Password").fill("her own")
        page.get_by_role("button", name="Log in").click()
        retry_in_browser(page, failed)
    assert run(failed).state == "queued"
