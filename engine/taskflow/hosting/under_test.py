"""What the engine needs to know of an app's tests, whose database may be a real one that nothing had used yet."""

from typing import Protocol

from sqlalchemy.orm import Session

#: The `request_id` of their runs. A mark on the whole database would outlive the tests, and cover later real use.
OF_A_TEST = "taskflow.testing"


class Plugin(Protocol):
    def before_writing(self, db: Session | None) -> None:
        """Given the host's session, or None for a transaction of TaskFlow's own."""

    def forbids_a_shell(self, entry: str | None) -> bool: ...


#: `taskflow.testing` hands itself down for as long as pytest runs.
plugin: Plugin | None = None
