"""Files that all processes share: in a folder or on S3, as STORAGE_URL says."""

import secrets
from functools import cache
from pathlib import Path

from shared.settings import settings
from shared.storage.base import Missing, Storage, StorageError, Unlistable
from shared.storage.folder import Folder
from shared.storage.privacy import close_to_others

__all__ = ["Missing", "Storage", "StorageError", "Unlistable", "storage", "storage_identity"]

_MARKER = ".taskflow-storage"


def storage() -> Storage:
    return _storage_at(settings().storage_url)


def storage_identity() -> str:
    """A random name kept in the storage itself. Two processes that read the same one share their files."""
    return storage().read_or_create(_MARKER, secrets.token_hex(8).encode()).decode()


@cache
def _storage_at(url: str) -> Storage:
    if url.startswith("s3://"):
        from shared.storage.bucket import Bucket  # a large library that a folder has no use for

        return Bucket(url)
    close_to_others(Path(url))
    return Folder(Path(url))
