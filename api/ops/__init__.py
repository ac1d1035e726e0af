"""The dashboard at /ops."""

from api.ops import exports, login, mail, overview, runs, schedule

blueprints = [each.blueprint for each in (login, overview, schedule, runs, exports, mail)]
