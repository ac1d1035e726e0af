"""Werkzeug compiles two URL builders for each route, which is most of the time that a test's new app takes."""

from functools import cache

from werkzeug.routing import Rule


def compile_builders_on_first_use():
    compile_now = Rule._compile_builder

    def compile_later(rule, append_unknown=True):
        compiled = cache(lambda: compile_now(rule, append_unknown))
        return lambda rule, /, **values: compiled()(rule, **values)

    Rule._compile_builder = compile_later
