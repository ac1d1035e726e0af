"""Admission: whether a run that has a limit may start now."""
