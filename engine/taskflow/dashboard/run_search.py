"""The form that filters runs."""

import re
from collections.abc import Callable, Collection
from datetime import datetime
from functools import partial
from typing import Any, NamedTuple

from flask import request
from sqlalchemy.orm import Session

from taskflow import clock
from taskflow.base.errors import BadInput
from taskflow.dashboard.forms import asked, query_problems
from taskflow.ledger.failure_groups import group_name
from taskflow.ledger.run_filter import KINDS, RunFilter
from taskflow.ledger.tables import STATES
from taskflow.operations.names import known_name, known_queue


class Field(NamedTuple):
    label: str
    parse: Callable[[str], Any] = str


def _one_of(what: str, choices: Collection[str], text: str) -> str:
    if text.lower() not in choices:
        raise BadInput(f"A {what} is one of {', '.join(choices)}.")
    return text.lower()


def _step_id(text: str) -> int:
    if not re.fullmatch(r"[1-9][0-9]{0,17}", text):
        raise BadInput("A step's id is a whole number.")
    return int(text)


class Search:
    """What the request asks for. If it has `problems`, the form says them, and it must not be used."""

    def __init__(self, db: Session) -> None:
        self._fields = {
            "state": Field("State", partial(_one_of, "state", STATES)),
            "job": Field("Job", partial(known_name, db)),
            "queue": Field("Queue", partial(known_queue, db)),
            "tag": Field("Tag"),
            "since": Field("Created since", clock.parse_instant),
            "until": Field("Created before", clock.parse_instant),
            "request_id": Field("Request id"),
            "unique_key": Field("Unique key"),
            "schedule": Field("Entry", partial(known_name, db)),
            "cause": Field("Cause"),
            "group": Field("Group of failures", group_name),
            "kind": Field("Kind", partial(_one_of, "kind", KINDS)),
            "step_id": Field("Parts of step", _step_id),
        }
        #: For links, as it was typed.
        self.typed = {name: text for name in self._fields if (text := request.values.get(name, "").strip())}
        self._given = {name: asked(name, self._fields[name].parse) for name in self.typed}
        self.filter = RunFilter(**{"name" if name == "job" else name: each for name, each in self._given.items()})
        self.problems = query_problems()
        if self.filter.since and self.filter.until and self.filter.until <= self.filter.since:
            self.problems["until"] = "The end must be later than the start."

    def in_words(self) -> dict[str, object]:
        """It says so too if any job or queue will do."""
        given = {"state": "any", "job": "any", "queue": "any"} | self._given
        return {
            self._fields[name].label: clock.iso(value) if isinstance(value, datetime) else value
            for name, value in given.items()
        }
