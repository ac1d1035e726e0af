"""The API behind a proxy that ends TLS."""

import psutil

from shared.settings import settings
from tests.support.ledger import work_off
from tests.support.people import PASSWORD, bearer, csrf, person, task
from tests.support.site import configure


def test_operator_logs_in_and_downloads_from_s3_through_nginx(tls_proxy, s3, site):
    root = person("Root", admin=True)
    for number in range(30):
        task(root, f"Task {number}", description="long " * 900)  # more than nginx keeps in memory
    configure(APP_ENV="production", DATABASE_URL=settings().database_url, MAIL_FROM="a@example.com")
    site.web("--workers", 1, "--bind", "127.0.0.1", PORT=tls_proxy.target)
    listening = [each.laddr for each in psutil.Process(site.processes[0].pid).net_connections() if not each.raddr]
    assert listening == [("127.0.0.1", tls_proxy.target)]

    with tls_proxy.client() as browser:
        form = browser.get("/ops", headers={"Accept": "text/html"}, follow_redirects=True)
        login = {"email": root.email, "password": PASSWORD, "csrf": csrf(form)}
        page = browser.post(form.url, data=login, headers={"Origin": tls_proxy.url}, follow_redirects=True)
        assert (page.status_code, str(page.url).rstrip("/")) == (200, f"{tls_proxy.url}/ops")
        assert {"Secure", "HttpOnly", "SameSite=Lax"} <= set(page.history[0].headers["Set-Cookie"].split("; "))

        browser.headers.update(bearer(root))
        download = browser.post("/api/v1/exports").headers["Location"] + "/download"
        work_off()
        whole = browser.get(download)
        assert (whole.text.count("Task "), int(whole.headers["Content-Length"])) == (30, len(whole.content))
        rest = browser.get(download, headers={"Range": "bytes=1000-", "If-Range": whole.headers["ETag"]})
        assert (rest.status_code, rest.content) == (206, whole.content[1000:])
