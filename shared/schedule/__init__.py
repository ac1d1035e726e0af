"""The schedule: entries, their slots and what became of each."""

from shared.schedule.registry import schedule
from shared.schedule.timing import next_slots

__all__ = ["next_slots", "schedule"]
