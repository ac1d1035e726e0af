"""The JSON API."""

from api.v1 import auth, exports, tasks, users

blueprints = [auth.blueprint, users.blueprint, tasks.blueprint, exports.blueprint]
