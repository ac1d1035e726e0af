"""The refusals that only the API has a use for."""

from taskflow import BadInput, Refused


class Invalid(BadInput):
    """One field's value is well-formed but not acceptable. The API answers 422."""

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(problem)
        self.field = field


class Unauthenticated(Refused):
    """The credentials are missing, wrong or out of date."""


class TooMany(Refused):
    def __init__(self, problem: str, *, retry_after: int) -> None:
        super().__init__(problem)
        self.retry_after = retry_after
