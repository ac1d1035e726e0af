"""Errors whose text is a sentence for the person who caused them, shown without a traceback."""


class Refused(Exception):
    """What was asked cannot be done as things stand. The command line exits 1."""


class NotFound(Refused):
    """The thing does not exist, or the caller may not know that it does."""


class BadInput(Refused, ValueError):
    """What was asked is malformed: an argument, a setting or a definition. The command line exits 2."""


class Invalid(BadInput):
    """One field's value is well-formed but not acceptable. The API answers 422."""

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(problem)
        self.field = field


class Unauthenticated(Refused):
    """The credentials are missing, wrong or out of date."""


class Forbidden(Refused):
    """The caller may see the thing, but not do this to it."""


class TooMany(Refused):
    def __init__(self, problem: str, *, retry_after: int) -> None:
        super().__init__(problem)
        self.retry_after = retry_after
