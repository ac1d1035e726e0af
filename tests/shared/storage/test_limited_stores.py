"""Stores and folders that lack something which S3 and a local disk have."""

import errno
import os
import stat
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from moto.server import DomainDispatcherApplication
from werkzeug import Request, Response

from shared import checks
from shared.exports.pruning import prune_exports
from shared.storage import Missing, StorageError, bucket, storage, storage_identity
from shared.storage.output import write_output


@pytest.fixture
def store(s3, monkeypatch):
    """A list of rules. Each sees a request and the stand-in's way to answer it, and may return a status instead."""
    rules, answer = [], DomainDispatcherApplication.__call__

    def limited(app, environ, start_response):
        def usual():
            return Response.from_app(lambda *call: answer(app, *call), environ, buffered=True)

        request = Request(environ)
        if status := next(filter(None, (rule(request, usual) for rule in rules)), None):
            request.get_data()
            return Response("<Error><Code>Refused</Code></Error>", status)(environ, start_response)
        return answer(app, environ, start_response)

    monkeypatch.setattr(DomainDispatcherApplication, "__call__", limited)
    monkeypatch.setattr(bucket, "RIVAL_SECONDS", 0)
    return rules


def no_listing(request, usual):
    if "list-type" in request.args or (request.method in ("GET", "HEAD") and usual().status_code == 404):
        return 403
    return None


def no_condition(request, _usual):
    return 501 if "If-None-Match" in request.headers else None


def ignored_condition(request, _usual):
    request.environ.pop("HTTP_IF_NONE_MATCH", None)


def assert_that_files_are_written():
    for _ in range(2):
        write_output("logs/added", [b"a"], append=True)
    for content in (b"old", b"new"):
        write_output("logs/replaced", [content], append=False)
    assert (storage().read("logs/added"), storage().read("logs/replaced")) == (b"aa", b"new")
    assert storage_identity() == storage_identity()


def test_store_with_no_conditional_put_and_no_right_to_list_works_and_the_doctor_names_the_right(store):
    store += [no_listing, no_condition]
    assert_that_files_are_written()
    with pytest.raises(Missing):
        storage().size("exports/gone")
    assert prune_exports(7).problems == []
    [(problem, fix)] = checks._storage()
    assert ("cannot be listed" in problem, "s3:ListBucket" in fix) == (True, True)


def test_file_that_may_not_be_read_is_not_taken_for_a_missing_one(store):
    storage().put("log", b"kept")
    for hidden in ("/log", ""):
        store[:] = [lambda request, _, end=hidden: request.method == "HEAD" and request.path.endswith(end) and 403]
        with pytest.raises(StorageError, match="refused the credentials"):
            storage().append("log", [b"more"])
    store.clear()
    assert storage().read("log") == b"kept"


@pytest.mark.parametrize("lack", [no_condition, ignored_condition])
def test_rivals_agree_on_a_new_file_without_a_conditional_put(store, lack, monkeypatch):
    """Both have found it missing. The second writes only once the first has, and while that waits for rivals."""
    first_waits, both_waited = threading.Event(), threading.Event()
    both_wait = threading.Barrier(2, both_waited.set, timeout=5)

    def wait_for_rivals(_seconds):
        first_waits.set()
        both_wait.wait()

    def second():
        first_waits.wait(5)
        storage().create("claim", b"yours")
        return storage().read("claim")

    store.append(lack)
    monkeypatch.setattr(bucket.Bucket, "_exists", lambda *_: both_waited.is_set())
    monkeypatch.setattr(bucket, "time", SimpleNamespace(sleep=wait_for_rivals))
    with ThreadPoolExecutor(1) as rival:
        theirs = rival.submit(second)
        assert storage().read_or_create("claim", b"mine") == theirs.result()


def test_folder_with_no_links_modes_or_sync_of_its_own_works(monkeypatch):
    def refuse(*_arguments, **_options):
        raise OSError(errno.EPERM, "Operation not permitted")

    def sync_files_only(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")

    for name in ("link", "chmod", "chown"):
        monkeypatch.setattr(os, name, refuse)
    monkeypatch.setattr(os, "fsync", sync_files_only)
    assert_that_files_are_written()
    assert list(checks._storage()) == []


def test_file_that_a_crash_left_empty_is_given_its_content_once():
    storage().put("claim", b"")
    with ThreadPoolExecutor(8) as rivals:
        [agreed] = set(rivals.map(storage().read_or_create, ["claim"] * 8, [b"%d" % each for each in range(8)]))
    assert len(agreed) == 1


def test_store_with_no_multipart_uploads_takes_small_files_and_the_doctor_names_the_lack(store):
    assert list(checks._storage()) == []
    store.append(lambda request, _: "uploads" in request.args and 400)
    assert_that_files_are_written()
    [(problem, _)] = checks._storage()
    assert "multipart" in problem
