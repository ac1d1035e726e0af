"""These only let Django know when the engine has new ones. `apps.py` applies those, before any of the project's."""
