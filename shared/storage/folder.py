"""Storage in a folder."""

import errno
import os
import secrets
import select
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from shared.storage.base import CHUNK, Missing, Storage, StorageError
from shared.storage.privacy import create_file, make_folder
from shared.storage.turns import lock_file

#: How long the reader of a pipe may take nothing.
STALL_SECONDS = 60


class Folder(Storage):
    def __init__(self, root: Path) -> None:
        self.root = root

    def write(self, name: str, chunks: Iterable[bytes]) -> None:
        with _explained("written"):
            _write_in_place(self._made(name), chunks, append=False)

    def replace(self, name: str, chunks: Iterable[bytes]) -> None:
        with _explained("written"):
            path = self._made(name)
            if not _can_be_swapped(path):
                _write_in_place(path, chunks, append=False)
                return
            with _draft(path, chunks) as draft:
                draft.replace(path)
            _sync_folder(path.parent)

    def create(self, name: str, data: bytes) -> None:
        def unless_it_has_content() -> Iterator[bytes]:
            if not self.size(name):  # asked only once the file is locked
                yield data

        self.append(name, unless_it_has_content())

    def append(self, name: str, chunks: Iterable[bytes]) -> None:
        with _explained("written"):
            _write_in_place(self._made(name), chunks, append=True)

    def size(self, name: str) -> int:
        with _explained("read"):
            return (self.root / name).stat().st_size

    def stream(self, name: str, start: int, stop: int) -> Iterator[bytes]:
        with _explained("read"):
            return _chunks((self.root / name).open("rb"), start, stop)

    def delete(self, name: str) -> None:
        with suppress(Missing), _explained("changed"):
            (self.root / name).unlink()

    def names(self, folder: str) -> Iterator[str]:
        with suppress(Missing), _explained("listed"), os.scandir(self.root / folder) as found:
            yield from (f"{folder}/{each.name}" for each in found if each.is_file(follow_symlinks=False))

    def _made(self, name: str) -> Path:
        """The file that the name leads to, in a folder that exists."""
        path = self.root / name
        if path.is_file() or not path.exists():  # /dev/stdout may lead to a pipe, which has no path
            path = Path(os.path.realpath(path))
        try:
            make_folder(path.parent)
        except (FileExistsError, NotADirectoryError) as error:
            raise StorageError("The storage cannot be written: a file stands where a folder should be.") from error
        return path


def _can_be_swapped(path: Path) -> bool:
    """Whether a new file can take its place, and differ in nothing but its content."""
    try:
        found = path.stat()
    except FileNotFoundError:
        return True
    plain = stat.S_ISREG(found.st_mode) and found.st_nlink == 1 and not _has_acl(path)
    mine = found.st_uid == os.geteuid() and found.st_gid in (os.getegid(), *os.getgroups())
    mounted = found.st_dev != path.parent.stat().st_dev
    return plain and mine and not mounted and os.access(path.parent, os.W_OK)


def _has_acl(path: Path) -> bool:
    try:
        return "system.posix_acl_access" in os.listxattr(path)
    except (AttributeError, OSError):  # not Linux, or a file system without them
        return False


@contextmanager
def _draft(path: Path, chunks: Iterable[bytes]) -> Iterator[Path]:
    draft = path.with_name(f".{secrets.token_hex(8)}.draft")
    try:
        _write_in_place(draft, chunks, append=False)
        with suppress(FileNotFoundError):
            found = path.stat()
            # Only what differs, since a file system without owners or modes may refuse to set any.
            if found.st_gid != draft.stat().st_gid:
                os.chown(draft, -1, found.st_gid)
            if found.st_mode != draft.stat().st_mode:
                draft.chmod(stat.S_IMODE(found.st_mode))
        yield draft
    finally:
        draft.unlink(missing_ok=True)


def _write_in_place(path: Path, chunks: Iterable[bytes], *, append: bool) -> None:
    try:
        descriptor, is_new = create_file(path), True
    except FileExistsError:
        # Not blocking, or a pipe with no reader would hold the thread for ever.
        descriptor, is_new = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_NONBLOCK), False
    try:
        if stat.S_ISREG(os.fstat(descriptor).st_mode):
            _fill(descriptor, chunks, append=append)
        else:
            _pour(descriptor, chunks)
    finally:
        os.close(descriptor)
    if is_new:
        _sync_folder(path.parent)


def _fill(descriptor: int, chunks: Iterable[bytes], *, append: bool) -> None:
    lock_file(descriptor)
    if not append:
        os.ftruncate(descriptor, 0)
    size = os.fstat(descriptor).st_size
    try:
        _pour(descriptor, chunks)
        os.fsync(descriptor)
    except BaseException:
        with suppress(OSError):
            os.ftruncate(descriptor, size)
        raise


def _pour(descriptor: int, chunks: Iterable[bytes]) -> None:
    writable = select.poll()
    writable.register(descriptor, select.POLLOUT)
    for chunk in chunks:
        rest = memoryview(chunk)
        while rest:
            try:
                rest = rest[os.write(descriptor, rest) :]
            except BlockingIOError:
                if not writable.poll(STALL_SECONDS * 1000):
                    raise OSError(errno.ETIMEDOUT, "Its reader has stopped") from None


def _chunks(file: BinaryIO, start: int, stop: int) -> Iterator[bytes]:
    with file:
        file.seek(start)
        while chunk := file.read(min(CHUNK, stop - file.tell())):
            yield chunk


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # which is how a network share says that it cannot sync a folder
            raise
    finally:
        os.close(descriptor)


@contextmanager
def _explained(verb: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if verb != "written" and isinstance(error, FileNotFoundError | NotADirectoryError):
            raise Missing from error
        raise StorageError(f"The storage cannot be {verb}: {(error.strerror or 'it failed').lower()}.") from error
