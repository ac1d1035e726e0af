"""The built-in entries."""

from shared.schedule import schedule
from shared.settings import settings

schedule.command("tasks:remind").daily_at("09:00")
schedule.command("exports:prune").daily()
schedule.command("exports:detect-stuck").every_five_minutes()

with schedule.group().even_in_maintenance_mode().even_when_paused():
    schedule.command("history:prune").hourly_at(17)
    if settings().heartbeat_url:
        schedule.command("monitor:ping").every_minute().catch_up("none")
