"""The entries that every host has."""

from taskflow.hosting import settings
from taskflow.schedule import schedule
from taskflow.schedule.built_in.housekeeping import ping, prune

with schedule.group().even_in_maintenance_mode().even_when_paused():
    schedule.job(prune).hourly_at(17)
    if settings().heartbeat_url:
        schedule.job(ping).every_minute().catch_up("none")
