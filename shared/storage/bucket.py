"""Storage on S3, or on any server that speaks its protocol."""

import os
import ssl
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from itertools import chain

from obstore.exceptions import AlreadyExistsError, BaseError, PermissionDeniedError, UnauthenticatedError
from obstore.store import S3Store

from shared.storage.base import CHUNK, Missing, Storage, StorageError, Unlistable
from shared.storage.turns import turn

#: S3 takes 10,000 parts, so this allows 50 GB. Two at a time keep the memory small.
PART = 5 * 1024 * 1024
#: For how long a request that meets a 5xx or no answer is tried again. Nobody waits for an upload, and to give one up
#: throws away the work that made it.
PATIENCE, UPLOAD_PATIENCE = timedelta(seconds=3), timedelta(seconds=30)
#: Without a conditional PUT, the time that a rival who also found a file missing gets to write it.
RIVAL_SECONDS = 1
_PROBE = ".taskflow-probe"


class Bucket(Storage):
    def __init__(self, url: str) -> None:
        if os.environ.get("SSL_CERT_FILE"):
            # To OpenSSL, and so to mail, that file adds to the system's folder of authorities. To obstore it would
            # replace them, unless the folder is named too.
            os.environ.setdefault("SSL_CERT_DIR", ssl.get_default_verify_paths().openssl_capath)
        self._url = url
        self._store, self._uploads = _open(url, PATIENCE), _open(url, UPLOAD_PATIENCE)

    def write(self, name: str, chunks: Iterable[bytes]) -> None:
        failures: list[BaseException] = []
        start, rest = bytearray(), iter(chunks)
        while len(start) <= PART and (chunk := next(rest, None)) is not None:
            start += chunk

        def source() -> Iterator[bytes]:
            try:
                yield bytes(start)
                start.clear()
                yield from rest
            except BaseException as error:
                failures.append(error)
                raise

        try:
            with _explained("written"):
                # One request is cheaper than three, and some stores take no parts.
                content = source() if len(start) > PART else bytes(start)
                self._uploads.put(name, content, chunk_size=PART, max_concurrency=2)
        except Exception:
            # obstore would report the failure of whatever makes the chunks as one of its own.
            if failures:
                raise failures.pop() from None
            raise

    def replace(self, name: str, chunks: Iterable[bytes]) -> None:
        self.write(name, chunks)  # an object appears only once it is whole

    def put(self, name: str, data: bytes) -> None:
        with _explained("written"):
            self._store.put(name, data)

    def takes_large_files(self, probe: str) -> bool:
        try:
            _open(self._url, PATIENCE / 3).put(probe, b"probe", use_multipart=True)
        except (BaseError, FileNotFoundError):
            return False
        return True

    def create(self, name: str, data: bytes) -> None:
        if self._exists(name):
            return
        once = _open(self._url, timedelta(0))  # a 501 would count as a passing fault
        try:
            for _ in range(2):  # some stores ignore the condition, and only one that keeps it refuses the second
                once.put(name, data, mode="create")
        except AlreadyExistsError:
            if self._exists(name):  # or else a rival's PUT is still under way, or the file may not be read
                return
        except (BaseError, FileNotFoundError):  # stores refuse the condition in many ways. Any other fault recurs
            if not self._exists(name):
                self.put(name, data)
        time.sleep(RIVAL_SECONDS)  # so that all go on to read what the last one wrote
        if not self._exists(name):
            raise StorageError("The storage cannot be read: it refused the credentials for a file.")

    def append(self, name: str, chunks: Iterable[bytes]) -> None:
        # S3 cannot append, so writers take turns to rewrite the whole object. It passes through the disk, so that
        # the download is over before the upload begins.
        with turn(f"append {name}"), tempfile.TemporaryFile() as earlier:
            self.create(name, b"")  # so a file that only seems to be missing is not overwritten
            with _explained("read"):
                earlier.writelines(self.stream(name, 0, self.size(name)))
            earlier.seek(0)
            self.write(name, chain(iter(lambda: earlier.read(CHUNK), b""), chunks))

    def size(self, name: str) -> int:
        with _explained("read"):
            try:
                return self._store.head(name)["size"]
            except PermissionDeniedError:
                # S3 says 403 of a missing file to whoever may not list. So see whether one that is there can be read.
                self._store.put(_PROBE, b"")
                self._store.head(_PROBE)
                raise Missing from None

    def stream(self, name: str, start: int, stop: int) -> Iterator[bytes]:
        if start == stop:
            return iter(())
        with _explained("read"):
            return map(bytes, self._store.get(name, options={"range": (start, stop)}).stream(CHUNK))

    def delete(self, name: str) -> None:
        with suppress(Missing), _explained("changed"):
            self._store.delete(name)

    def names(self, folder: str) -> Iterator[str]:
        with _explained("listed"):
            try:
                for batch in self._store.list(folder, chunk_size=1000):
                    yield from (each["path"] for each in batch)
            except BaseError as error:
                if "403 Forbidden" in str(error):  # obstore gives a listing's errors no class
                    raise Unlistable from error
                raise

    def _exists(self, name: str) -> bool:
        try:
            self.size(name)
        except Missing:
            return False
        return True


def _open(url: str, patience: timedelta) -> S3Store:
    endpoint = os.environ.get("AWS_ENDPOINT_URL") or os.environ.get("AWS_ENDPOINT") or ""
    with _explained("opened"):
        return S3Store.from_url(
            url,
            client_options={
                "allow_http": endpoint.startswith("http://"),
                "connect_timeout": "3s",
                # A download lasts as long as its client takes, so only silence is a fault.
                "timeout": "24h",
                "read_timeout": "60s",
            },
            retry_config={"max_retries": 1000, "retry_timeout": patience, "backoff": {"max_backoff": patience / 6}},
        )


@contextmanager
def _explained(verb: str) -> Iterator[None]:
    try:
        yield
    except (PermissionDeniedError, UnauthenticatedError) as error:
        raise StorageError(f"The storage cannot be {verb}: it refused the credentials.") from error
    except FileNotFoundError as error:
        if verb in ("read", "changed"):
            raise Missing from error
        raise StorageError(f"The storage cannot be {verb}: its bucket does not exist.") from error
    except BaseError as error:
        raise StorageError(f"The storage cannot be {verb}: it is unreachable, or answered with an error.") from error
