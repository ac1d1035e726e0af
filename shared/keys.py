"""Making a key for APP_KEY."""

from taskflow.hosting.keys import generate_key

__all__ = ["generate_key"]
