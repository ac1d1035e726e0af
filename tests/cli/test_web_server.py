import pytest

from cli.web_server import listening_address
from taskflow.base.errors import BadInput
from tests.support.production import deploy


def test_bind_address_gets_what_it_leaves_out():
    assert listening_address(None) == "127.0.0.1:3000"
    deploy()
    given = [None, ":8000", " 10.0.0.5 ", "web.internal:80", "::", "[::1]", "[::1]:8000"]
    whole = ["0.0.0.0:3000", "0.0.0.0:8000", "10.0.0.5:3000", "web.internal:80", "[::]:3000", "[::1]:3000", given[-1]]
    assert list(map(listening_address, given)) == whole
    for bad in ("8000", "a:0", "a:65536", "a:http", "http://a:80", "unix:/run/a.sock"):
        with pytest.raises(BadInput, match="--bind takes"):
            listening_address(bad)
