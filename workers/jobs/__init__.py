"""The built-in jobs. Every module here is loaded by every process."""
