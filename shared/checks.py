"""What `taskflow doctor` checks of the service itself."""

import secrets

from shared.env_file import env_file_problems
from shared.mail.errors import MailError
from shared.mail.findings import mail_findings, still_stands
from shared.mail.smtp import check_mail_server
from shared.settings import settings
from shared.storage import StorageError, Unlistable, storage, storage_identity
from taskflow.database import cause_of, reading
from taskflow.hosting import Check, Problems
from taskflow.monitoring import WORKER, live_processes


def _storage() -> Problems:
    probe = f"exports/.doctor-{secrets.token_hex(4)}"
    try:
        storage().put(probe, b"probe")
        storage().read(probe)
        takes_large_files = storage().takes_large_files(probe)
        storage().delete(probe)
        if not takes_large_files:
            yield (
                "The storage refuses multipart uploads, so no file over 5 MB can be written.",
                "Allow them, or use a store that has them.",
            )
        next(storage().names("exports"), None)
    except Unlistable as error:
        yield f"{error} So files that a crash leaves are never deleted.", "Allow them s3:ListBucket."
    except StorageError as error:
        yield (
            f"{error} ({cause_of(error.__cause__ or error)})",
            "Check STORAGE_URL, its permissions and its free space.",
        )


def _smtp() -> Problems:
    if settings().deployed and settings().mail_url == "memory://":
        yield "MAIL_URL is memory://, so no mail leaves.", "Set it to your mail server."
    try:
        check_mail_server()
    except MailError as error:
        yield str(error), "Check the server, and the scheme, port and login in MAIL_URL."


def _mail() -> Problems:
    with reading() as db:
        findings = list(mail_findings(db))
    return [(each.cause, each.remedy) for each in findings if still_stands(each)]


def _shared_storage() -> Problems:
    try:
        mine = storage_identity()
    except StorageError:
        return  # the check of storage has said so
    with reading() as db:
        others = [each.id for each in live_processes(db, WORKER) if each.details.get("storage", mine) != mine]
    if others:
        problem = f"These workers see other storage than this process, or none: {', '.join(others[:10])}."
        yield problem, "Give every process the same STORAGE_URL, on a shared volume or on S3."


CHECKS = [
    Check(".env", env_file_problems, needs_database=False),
    Check("storage", _storage, needs_database=False),
    Check("workers' storage", _shared_storage),
    Check("smtp", _smtp, needs_database=False),
    Check("mail", _mail),
]
