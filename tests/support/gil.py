"""Holding the GIL, as one long call into C does."""

import ctypes
import sqlite3
import time

from sqlalchemy import Pool, event

# There is no lock here, since other tests interrupt threads and fork.
_in_use, _hogs = set(), []


def hold_the_gil(seconds, first=lambda: None):
    """Not while another thread uses SQLite, whose one write lock would then stop every process."""
    while True:
        _hogs.append(seconds)
        try:
            if not _in_use:
                first()
                ctypes.PyDLL(None).sleep(seconds)
                return
        finally:
            _hogs.pop()
        time.sleep(0.01)


@event.listens_for(Pool, "checkout")
def _taken(connection, record, _proxy):
    if isinstance(connection, sqlite3.Connection):
        _in_use.add(record)
        while _hogs:
            time.sleep(0.01)


@event.listens_for(Pool, "checkin")
def _returned(_connection, record):
    _in_use.discard(record)
