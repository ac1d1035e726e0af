"""Jinja templates, in a package so that they ship in the wheel."""
