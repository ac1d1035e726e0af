"""One Chromium for all tests, and the app served to it from the test's own process."""

import shutil
import subprocess
import threading
from contextlib import contextmanager
from functools import cache

from playwright.sync_api import expect
from werkzeug.serving import WSGIRequestHandler, make_server

from api.app import create_app
from shared.users.tokens import login_token
from tests.support.servers import need
from tests.support.waiting import wait_for

PHONE = {"width": 360, "height": 740}
_FLAGS = (
    "--headless --no-sandbox --disable-gpu --disable-dev-shm-usage --no-first-run --no-startup-window "
    "--disable-background-networking --disable-component-update --disable-extensions --remote-debugging-port=0 "
    "--no-proxy-server --hide-scrollbars --disable-back-forward-cache"
)
#: Each new window would load pages for an address bar that nobody sees, and start a process for a next tab.
_UNUSED = "WebUIOmniboxPopup,WebUIOmniboxAimPopup,PreloadTopChromeWebUI,InitialWebUI,SpareRendererForSitePerProcess"
expect.set_options(timeout=30_000)


@contextmanager
def running_chromium(folder):
    """Yields the address to drive it at."""
    program = need("Chromium", shutil.which("chromium") or shutil.which("chromium-browser"))
    only_loopback = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost"
    command = [program, *_FLAGS.split(), f"--disable-features={_UNUSED}", only_loopback, f"--user-data-dir={folder}"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            announced = folder / "DevToolsActivePort"
            port = wait_for(lambda: announced.exists() and announced.read_text().split(), what="Chromium")[0]
            yield f"http://127.0.0.1:{port}"
        finally:
            process.terminate()


class _Handler(WSGIRequestHandler):
    timeout = 10

    def log(self, *_):
        pass


@contextmanager
def served_app():
    """Yields its address. The app is made for the first request, so a test can change the settings until then."""
    app = cache(create_app)
    server = make_server("127.0.0.1", 0, lambda *call: app()(*call), threaded=True, request_handler=_Handler)
    server.daemon_threads = False  # so that no request outlives its test
    thread = threading.Thread(target=server.serve_forever, args=(0.02,))
    thread.start()
    try:
        yield f"http://127.0.0.1:{server.port}"
    finally:
        server.shutdown()
        thread.join()


def log_in_as(page, user):
    """Without the form."""
    app = create_app()
    cookie = app.session_interface.get_signing_serializer(app).dumps({"token": login_token(user)})
    name = app.config["SESSION_COOKIE_NAME"]
    page.context.add_cookies([{"name": name, "value": cookie, "domain": "127.0.0.1", "path": "/"}])


def refresh(page):
    """Have a page of the dashboard refresh itself now, instead of within five seconds."""
    page.evaluate("keepRefreshing()")


def fits(page):
    """Whether the page needs no scrolling sideways."""
    return page.evaluate("document.documentElement.scrollWidth <= innerWidth")
