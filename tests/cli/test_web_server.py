import os
import resource
import tempfile

import pytest

from cli.web_server import WebServer, _possible_connections, listening_address
from taskflow.base.errors import BadInput, Refused
from taskflow.monitoring.doctor import examine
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


def test_lack_of_any_temporary_folder_is_named(monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", None)
    monkeypatch.setattr(tempfile, "_candidate_tempdir_list", list)
    assert [each.fix for each in examine() if each.check == "temporary folder"] == ["Set TMPDIR to one."]
    with pytest.raises(Refused, match="Set TMPDIR"):
        WebServer("127.0.0.1:1", 1, 1, 1)


def test_server_leaves_room_for_the_files_that_are_open_already(monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (3000, 3000))
    before = _possible_connections()
    held = [os.open(os.devnull, os.O_RDONLY) for _ in range(300)]
    after = _possible_connections()
    for each in held:
        os.close(each)
    assert before - after >= 90
