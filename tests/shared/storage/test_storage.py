import shutil
import ssl
import time
from contextlib import closing
from datetime import timedelta
from urllib.parse import urlsplit

import pytest
import trustme
from moto.server import DomainDispatcherApplication
from werkzeug import Request, Response

from shared import checks
from shared.storage import Missing, StorageError, bucket, storage, storage_identity
from shared.storage.bucket import Bucket
from shared.storage.owners import delete_if_ours
from tests.support.site import configure
from tests.support.tls_proxy import TlsProxy
from tests.support.waiting import free_port


def test_files_are_written_read_listed_and_deleted(either_storage):
    place = storage()
    big = bytes(range(256)) * 48_000  # three parts of an S3 upload
    place.write("exports/big", (big[start : start + 100_000] for start in range(0, len(big), 100_000)))
    place.write("exports/empty", [])

    assert (place.read("exports/big"), place.read("exports/empty")) == (big, b"")
    assert b"".join(place.stream("exports/big", 300, 700_000)) == big[300:700_000]
    assert sorted(place.names("exports")) == ["exports/big", "exports/empty"]
    for _ in range(2):
        place.delete("exports/big")
    with pytest.raises(Missing):
        place.size("exports/big")
    assert list(place.names("nothing")) == []


def test_small_files_are_replaced_appended_and_created_once(either_storage):
    place = storage()
    place.append("logs/out", [b"a"])
    place.append("logs/out", [b"b"])
    place.create("logs/out", b"ignored")
    assert place.read("logs/out") == b"ab"
    place.replace("logs/out", [b"c"])
    assert (place.read("logs/out"), list(place.names("logs"))) == (b"c", ["logs/out"])


def test_failure_of_the_source_is_not_blamed_on_the_storage(either_storage):
    def chunks():
        yield b"a"
        raise KeyError("the source")

    with pytest.raises(KeyError, match="the source"):
        storage().write("exports/file", chunks())


def test_identity_tells_two_storages_apart():
    first = storage_identity()
    assert storage_identity() == first
    configure(STORAGE_URL="elsewhere")
    assert storage_identity() != first


def test_unreachable_store_is_named_without_its_address(s3, monkeypatch):
    monkeypatch.setattr(bucket, "UPLOAD_PATIENCE", timedelta(seconds=0.6))
    configure(STORAGE_URL="s3://private-bucket", AWS_ENDPOINT_URL=f"http://127.0.0.1:{free_port()}")
    with pytest.raises(StorageError) as failure:
        storage().write("exports/file", [b"a"])
    assert str(failure.value) == "The storage cannot be written: it is unreachable, or answered with an error."


def test_request_and_doctor_do_not_wait_for_s3_as_long_as_an_upload(s3, monkeypatch):
    uploads = []
    monkeypatch.setattr(Bucket, "write", lambda *upload: uploads.append(upload))
    delete_if_ours("exports/file")
    assert list(checks._storage()) == []
    assert (uploads, len(list(storage().names(".taskflow-owners")))) == ([], 1)


def test_upload_outlasts_a_second_of_slow_down(s3, monkeypatch):
    requests, answer = [], DomainDispatcherApplication.__call__

    def busy_at_first(app, environ, start_response):
        requests.append(time.monotonic())
        if requests[-1] - requests[0] > 1:
            return answer(app, environ, start_response)
        busy = Response("<Error><Code>SlowDown</Code></Error>", 503)
        Request(environ).get_data()
        return busy(environ, start_response)

    monkeypatch.setattr(DomainDispatcherApplication, "__call__", busy_at_first)
    storage().write("exports/file", [b"all of it"])
    assert (storage().read("exports/file"), len(requests) > 4) == (b"all of it", True)


@pytest.mark.processes
def test_authority_for_mail_adds_to_those_that_s3_is_trusted_by(s3, s3_server, tmp_path, monkeypatch):
    trustme.CA().cert_pem.write_to_path(tmp_path / "mail.pem")
    (system := tmp_path / "certs").mkdir()
    paths = ssl.get_default_verify_paths()._replace(openssl_capath=str(system))
    monkeypatch.setattr(ssl, "get_default_verify_paths", lambda: paths)
    with closing(TlsProxy(urlsplit(s3_server).port)) as proxy:
        shutil.copy(proxy.authority, system / "0123abcd.0")
        configure(AWS_ENDPOINT_URL=proxy.url, SSL_CERT_FILE=tmp_path / "mail.pem", SSL_CERT_DIR=None)
        storage().create("file", b"over TLS")
        assert storage().read("file") == b"over TLS"
