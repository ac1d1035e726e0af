"""Workflows: a job that waits ends its attempt, and is called again later, when recorded steps return their values."""
