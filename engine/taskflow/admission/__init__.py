"""Admission: whether a run that has a limit may start now.

Such a run waits at a gate, where it costs no message, thread or attempt. It is admitted only when it could start
within every limit, so claiming it needs no further check. A plain run never comes here.
"""
