"""An export's file as a response: streamed, named, and resumable."""

import hashlib

from flask import Response, request

from api.errors import Problem, retry_after
from shared.exports.formats import FORMATS
from shared.exports.tables import PENDING, Export
from shared.storage import Missing, storage


def download(export: Export) -> Response:
    if export.status == PENDING:
        raise Problem(409, "The export is not ready yet.", retry_after(2))
    if export.file is None:
        raise Problem(410, f"The export failed. {export.error}")
    try:
        return _send(export, export.file)
    except Missing:
        raise Problem(410, "The export's file is gone. Ask for a new export.") from None


def _send(export: Export, file: str) -> Response:
    size = storage().size(file)
    etag = hashlib.sha256(file.encode()).hexdigest()[:32]  # a file never changes, and no other has its name
    part = _wanted_part(size, etag)
    start, stop = part or (0, size)
    chunks = iter(()) if request.method == "HEAD" else storage().stream(file, start, stop)
    response = Response(chunks, 206 if part else 200, content_type=FORMATS[export.format].media_type)
    response.content_length = stop - start
    response.accept_ranges = "bytes"
    response.set_etag(etag)
    response.headers["Content-Disposition"] = f'attachment; filename="tasks-{export.id}.{export.format}"'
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
