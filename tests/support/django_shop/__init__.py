"""A Django app, for the project that `django_project.py` sets up in the tests' own process."""
