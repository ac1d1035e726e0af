"""Storage in a folder."""

import os
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from shared.storage.base import CHUNK, Missing, Storage, StorageError


class Folder(Storage):
    def __init__(self, root: Path) -> None:
        self.root = root

    def write(self, name: str, chunks: Iterable[bytes]) -> None:
        with _explained("written"), self._made(name).open("wb") as file:
            file.writelines(chunks)
            file.flush()
            os.fsync(file.fileno())
            _sync_folder((self.root / name).parent)

    def replace(self, name: str, data: bytes) -> None:
        with self._draft(name, data) as draft:
            draft.replace(self.root / name)

    def create(self, name: str, data: bytes) -> None:
        with self._draft(name, data) as draft, suppress(FileExistsError):
            (self.root / name).hardlink_to(draft)

    def append(self, name: str, data: bytes) -> None:
        with _explained("written"), self._made(name).open("ab", buffering=len(data) + 2) as file:
            file.write(data)  # in one write, so that two workers' output does not interleave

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
        path = self.root / name
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
        except (FileExistsError, NotADirectoryError) as error:
            raise StorageError("The storage cannot be written: a file stands where a folder should be.") from error
        return path

    @contextmanager
    def _draft(self, name: str, data: bytes) -> Iterator[Path]:
        draft = f"{name}.{secrets.token_hex(4)}.draft"
        try:
            self.write(draft, [data])
            with _explained("written"):
                yield self.root / draft
        finally:
            self.delete(draft)


def _chunks(file: BinaryIO, start: int, stop: int) -> Iterator[bytes]:
    with file:
        file.seek(start)
        while chunk := file.read(min(CHUNK, stop - file.tell())):
            yield chunk


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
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
