"""gunicorn's threaded worker, with a thread for each connection and a deadline on every wait for a client.

The stock one reads without a deadline, on the same few threads that do the work. Here a waiting client costs an idle
thread, and `api.admission` bounds the work.
"""

import socket
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import islice
from typing import Any

from gunicorn import util
from gunicorn.http.unreader import SocketUnreader
from gunicorn.workers.base import Worker
from gunicorn.workers.gthread import ThreadWorker
from werkzeug.exceptions import RequestTimeout

#: A request has this long to arrive, and a second more for each `BYTES_A_SECOND` that have, up to the longest.
READ_SECONDS = 10
BYTES_A_SECOND = 10_000
LONGEST_READ_SECONDS = 120
#: A client that takes no chunk of an answer in this time has stopped reading.
STALL_SECONDS = 60
TOO_SLOW = (
    f"The request came too slowly. It has {READ_SECONDS} seconds, and one more for each {BYTES_A_SECOND:,} bytes."
)


class _TimedReader(SocketUnreader):  # type: ignore[misc]
    """One deadline for a whole request. A timeout for each read would let a byte now and then put it off for ever."""

    def start_request(self) -> None:
        self._began, self._received = time.monotonic(), 0

    def chunk(self, size_hint: int | None = None) -> bytes:
        allowed = min(READ_SECONDS + self._received / BYTES_A_SECOND, LONGEST_READ_SECONDS)
        left = self._began + allowed - time.monotonic()
        if left > 0:
            self.sock.settimeout(left)
            try:
                data: bytes = super().chunk(size_hint)
            except TimeoutError:
                pass
            else:
                self._received += len(data)
                return data
            finally:
                self.sock.settimeout(STALL_SECONDS)
        if not self._received:
            return b""  # a connection that was opened ahead of need is just closed
        raise RequestTimeout(TOO_SLOW)


class WebWorker(ThreadWorker):  # type: ignore[misc]
    def get_thread_pool(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(self.cfg.worker_connections)  # they start only as they are needed

    def handle_quit(self, sig: int, frame: Any) -> None:
        """The stock one takes the pool's lock, which the thread that the signal has interrupted may be holding."""
        Worker.handle_quit(self, sig, frame)

    def handle(self, conn: Any) -> bool:
        if not conn.initialized:
            conn.init()
            conn.parser.unreader = _TimedReader(conn.sock)
        conn.parser.unreader.start_request()
        if super().handle(conn):
            return True
        # This waits for the client to hang up. gunicorn would do so on the one thread that accepts connections.
        util.close_graceful(conn.sock)
        return False

    def handle_request(self, req: Any, conn: Any) -> Any:
        conn.sock.settimeout(STALL_SECONDS)
        return super().handle_request(req, conn)

    def handle_error(self, req: Any, client: socket.socket, addr: Any, exc: BaseException) -> None:
        if not isinstance(exc, RequestTimeout):
            super().handle_error(req, client, addr, exc)
        elif req is None:  # once the headers are in, the app gives the answer
            with suppress(OSError):
                util.write_error(client, 408, "Request Timeout", TOO_SLOW)

    def murder_keepalived(self, force: bool = False) -> None:
        """Idle connections are kept for minutes, so the oldest go early before they can keep new clients out."""
        too_many = len(self.keepalived_conns) - self.cfg.worker_connections // 2
        for conn in islice(self.keepalived_conns, max(too_many, 0)):
            conn.timeout = 0
        super().murder_keepalived(force)

    def finish_request(self, conn: Any, fs: Future[bool]) -> None:
        if conn.sock.fileno() < 0:
            self.nr_conns -= 1
        else:
            super().finish_request(conn, fs)
