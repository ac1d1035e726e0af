"""A zone's rules as SQL. PostgreSQL's own zone data may be older than TaskFlow's, and reads `CET` as a fixed offset."""

from bisect import bisect_left
from datetime import UTC, datetime
from typing import Any
from zoneinfo import ZoneInfo

from sqlalchemy import ColumnElement, DateTime, Grouping, Integer, func, literal, literal_column, select
from sqlalchemy.dialects.postgresql import ARRAY

from shared.exports.rows import Snapshot
from shared.tasks.tables import Task

#: No zone has kept an offset for less than this many seconds.
_STEP = 3 * 86400
# As an offset, since a name would be looked up for each value.
_UTC: ColumnElement[Any] = literal_column("interval '0'")
_SECOND: ColumnElement[Any] = literal_column("interval '1 second'")
_ORIGIN: ColumnElement[Any] = literal_column("timestamp '0001-01-01'")


class Offsets:
    """Those that the export's zone has, from its earliest time to its latest."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._zone = snapshot.zone
        # It saves a tenth of a CSV's time, since `date_trunc` takes each value apart.
        self._has_date_bin = (snapshot.connection.dialect.server_version_info or ()) >= (14,)
        self._changes: list[datetime] = []
        #: East of UTC: before the first change, and after each.
        self.seconds = [0]
        if self._zone.key != "UTC" and snapshot.total:
            times = (Task.due_at, Task.created_at, Task.changed_at, Task.remind_at)
            ends = select(*(end(time) for time in times for end in (func.min, func.max))).where(*snapshot.conditions)
            found = [int(each.timestamp()) for each in snapshot.connection.execute(ends).one() if each]
            self._find_changes(min(found) - 1, max(found))

    def at(self, instant: Any) -> ColumnElement[int]:
        passed = func.width_bucket(instant, literal(self._changes, ARRAY(DateTime(timezone=True))), type_=Integer)
        found: ColumnElement[int] = Grouping(literal(self.seconds, ARRAY(Integer)))[passed + 1]
        return found

    def wall_time(self, instant: Any) -> ColumnElement[datetime]:
        exact = func.timezone(_UTC, instant)
        in_utc = func.date_bin(_SECOND, exact, _ORIGIN) if self._has_date_bin else func.date_trunc("second", exact)
        return in_utc if self.seconds == [0] else in_utc + self.at(instant) * _SECOND

    def _find_changes(self, first: int, last: int) -> None:
        self.seconds = [_offset(self._zone, first)]
        for start in range(first, last, _STEP):
            if (offset := _offset(self._zone, start + _STEP)) != self.seconds[-1]:
                step = range(start, start + _STEP)
                change = start + bisect_left(step, True, key=lambda at: _offset(self._zone, at) != self.seconds[-1])
                self._changes.append(datetime.fromtimestamp(change, UTC))
                self.seconds.append(offset)


def _offset(zone: ZoneInfo, timestamp: int) -> int:
    offset = datetime.fromtimestamp(timestamp, zone).utcoffset()
    return int(offset.total_seconds()) if offset else 0
