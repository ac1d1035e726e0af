"""The example of each request body. Without one, /docs would fill every field with "string", and store that."""

import secrets

from taskflow import clock


def examples() -> dict[tuple[str, str], object]:
    """By method and path. Each reader gets accounts of their own, whose password nobody else has seen."""
    mark, year = secrets.token_hex(3), clock.now().year + 2
    ana = {"email": f"ana.{mark}@example.com", "password": secrets.token_urlsafe(12)}
    ben = {"email": f"ben.{mark}@example.com", "password": secrets.token_urlsafe(12)}
    times = {"due_at": f"{year}-01-15", "remind_at": f"{year}-01-15T09:00+01:00", "repeat": "monthly"}
    weekly = {"cron": "0 8 * * mon", "format": "xlsx", "assigned_to": "me", "paused": True}
    return {
        ("post", "/auth/register"): {"name": "Ana", **ana, "timezone": "Europe/Berlin"},
        ("post", "/auth/login"): ana,
        ("post", "/auth/forgot-password"): {"email": ana["email"]},
        ("post", "/auth/reset-password"): {"token": "PASTE IT FROM THE MAILED LINK", "password": ana["password"]},
        ("patch", "/me"): {"overdue_reminders": False},
        ("post", "/users"): {"name": "Ben", **ben, "timezone": "Europe/Berlin"},
        ("patch", "/users/{id}"): {"overdue_reminders": False},
        ("post", "/tasks"): {"title": "Call Ben", "assigned_to": "me", **times},
        ("patch", "/tasks/{id}"): {"status": "in_progress"},
        ("post", "/exports"): {"status": "todo,in_progress", "separator": ";", "timezone": "Europe/Berlin"},
        ("post", "/export-schedules"): weekly,
        ("patch", "/export-schedules/{id}"): {"paused": True},
        ("post", "/runs"): {"job": "exports:detect-stuck", "arguments": {}},
        ("post", "/runs/{id}/signals/{name}"): {"by": 3},
    }
