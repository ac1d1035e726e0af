"""The schedule: entries, their slots and what became of each."""

from taskflow.schedule.cron import fixed_instant
from taskflow.schedule.registry import schedule
from taskflow.schedule.spelling import parse_time
from taskflow.schedule.timing import Timing, next_slots

__all__ = ["Timing", "fixed_instant", "next_slots", "parse_time", "schedule"]
