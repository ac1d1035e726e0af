import pytest
from flask import request

from api.app import create_app
from tests.support.site import configure


@pytest.mark.parametrize(("proxies", "scheme"), [(0, "http"), (1, "https"), (2, "https")])
def test_scheme_is_taken_from_a_trusted_proxy_only(proxies, scheme):
    """Not through nginx: gunicorn believes any proxy that is on loopback."""
    configure(TRUSTED_PROXIES=proxies)
    app = create_app()
    app.get("/scheme")(lambda: request.scheme)
    assert app.test_client().get("/scheme", headers={"X-Forwarded-Proto": "https"}).text == scheme
