"""Loaded with each app's `jobs.py`. In a project that uses the backend, it loads their `tasks.py` too."""

import django

if django.VERSION >= (6, 0):
    from taskflow.django.backend import load_tasks

    load_tasks()
