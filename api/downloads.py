"""An export's file as a response: streamed, named, and resumable."""

import hashlib
import threading
from collections import Counter

from flask import Response, current_app, request

from api.errors import Problem, retry_after
from shared.exports.access import WITHHELD, is_withheld
from shared.exports.formats import FORMATS
from shared.exports.tables import PENDING, Export
from shared.storage import Missing, storage
from shared.users.tables import User


class DownloadSlots:
    """A download holds a file open and a chunk in memory for as long as its client takes, so they are counted."""

    def __init__(self, threads: int) -> None:
        self._total = max(threads * 3 // 4, 1)
        self._in_use: Counter[int] = Counter()
        self._lock = threading.Lock()

    def hold(self, user_id: int, response: Response) -> None:
        with self._lock:
            if self._in_use.total() >= self._total or 2 * self._in_use[user_id] >= self._total:
                raise Problem(503, "Too many downloads are under way. Try again shortly.", retry_after(5))
            self._in_use[user_id] += 1
        response.call_on_close(lambda: self._release(user_id))

    def _release(self, user_id: int) -> None:
        with self._lock:
            self._in_use -= Counter([user_id])


def download(export: Export, owner: User) -> Response:
    if export.status == PENDING:
        raise Problem(409, "The export is not ready yet.", retry_after(2))
    if export.file is None:
        raise Problem(410, f"The export failed. {export.error}")
    try:
        size = storage().size(export.file)
        if is_withheld(export, owner):
            raise Problem(410, f"The export is withheld. {WITHHELD} Ask for a new export.")
        return _send(export, export.file, size)
    except Missing:
        raise Problem(410, "The export's file is gone. Ask for a new export.") from None


def _send(export: Export, file: str, size: int) -> Response:
    etag = hashlib.sha256(file.encode()).hexdigest()[:32]  # a file never changes, and no other has its name
    part = _wanted_part(size, etag)
    start, stop = part or (0, size)
    chunks = iter(()) if request.method == "HEAD" else storage().stream(file, start, stop)
    response = Response(chunks, 206 if part else 200, content_type=FORMATS[export.format].media_type)
    response.content_length = stop - start
    response.accept_ranges = "bytes"
    response.set_etag(etag)
    response.headers["Content-Disposition"] = f'attachment; filename="tasks-{export.id}.{export.format}"'
    if "gunicorn.socket" in request.environ:
        current_app.extensions["downloads"].hold(export.user_id, response)
    if part:
        response.headers["Content-Range"] = f"bytes {start}-{stop - 1}/{size}"
    return response


def _wanted_part(size: int, etag: str) -> tuple[int, int] | None:
    """A range that is malformed, multiple or for another version is ignored, as RFC 9110 allows."""
    wanted = request.range
    if wanted is None or wanted.units != "bytes" or len(wanted.ranges) != 1 or size == 0:
        return None
    if "If-Range" in request.headers and request.if_range.etag != etag:
        return None
    if wanted.ranges[0][0] < -size:
        return 0, size
    if part := wanted.range_for_length(size):
        return part
    raise Problem(416, f"The file has only {size} bytes.", {"Content-Range": f"bytes */{size}"})
