"""What a place for files can do."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import suppress

CHUNK = 256 * 1024


class StorageError(Exception):
    """Its text is fit for an end user: it names the cause, and no path, host or bucket."""


class Missing(StorageError):
    def __init__(self) -> None:
        super().__init__("The file is not in the storage.")


class Unlistable(StorageError):
    def __init__(self) -> None:
        super().__init__("The storage cannot be listed: its credentials have no right to that.")


class Storage(ABC):
    @abstractmethod
    def write(self, name: str, chunks: Iterable[bytes]) -> None:
        """Durable once it returns. If it raises, a part may be left, so give each try a name of its own."""

    @abstractmethod
    def replace(self, name: str, chunks: Iterable[bytes]) -> None:
        """Readers see the old content or the new, never a part. A file keeps its mode, its owner and its links."""

    @abstractmethod
    def create(self, name: str, data: bytes) -> None:
        """Write a small file, unless it is there. Of several that try at once, all then read the same."""

    @abstractmethod
    def append(self, name: str, chunks: Iterable[bytes]) -> None:
        """Adds all of it, with no other writer's in between, or nothing."""

    @abstractmethod
    def size(self, name: str) -> int: ...

    @abstractmethod
    def stream(self, name: str, start: int, stop: int) -> Iterator[bytes]:
        """Opens the file before it returns, so a failure comes before the first byte is promised."""

    @abstractmethod
    def delete(self, name: str) -> None:
        """A file that is missing counts as deleted."""

    @abstractmethod
    def names(self, folder: str) -> Iterator[str]:
        """The full names of the files in a folder, in no order."""

    def put(self, name: str, data: bytes) -> None:
        """Write or replace a small file, for a caller who cannot wait long."""
        self.replace(name, [data])

    def takes_large_files(self, probe: str) -> bool:
        """It may write a small file of this name to find out."""
        return True

    def read_or_create(self, name: str, data: bytes) -> bytes:
        """What the first caller gave."""
        with suppress(Missing):
            if found := self.read(name):  # it is empty while it is being made, or if a crash came then
                return found
        self.create(name, data)
        return self.read(name)

    def read(self, name: str) -> bytes:
        size = self.size(name)
        return b"".join(self.stream(name, 0, size)) if size else b""
