"""The engine's own jobs and entries."""
