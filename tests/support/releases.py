"""Versions of one job, as in a rolling deploy."""

import sys
from types import ModuleType

from taskflow import broker
from taskflow.ledger.messages.publisher import flush_publisher

PRELUDE = """
from dataclasses import dataclass, field
from enum import Enum
from typing import Literal
from pydantic import AliasChoices, BaseModel, ConfigDict, Field, SecretStr, computed_field, model_validator
from typing_extensions import NotRequired, TypedDict
from taskflow import current_run, job
called = []
"""


class Release:
    """One version of the job `ship`. This process has the code of the one that was last used."""

    def __init__(self, parameters, types="", options="", body="called.append(locals())"):
        broker.actors.pop("ship", None)
        self.code = sys.modules["a_release"] = ModuleType("a_release")
        source = f"{PRELUDE}{types}\n@job('ship', tries=1, {options})\ndef ship({parameters}):\n    {body}"
        exec(source, vars(self.code))
        self.code.ship.signature.check()
        self.worker = None

    @property
    def ship(self):
        broker.actors["ship"] = self.code.ship
        return self.code.ship

    def start(self, parts):
        assert self.ship
        self.worker = parts(threads=1)
        return self

    def work(self):
        """Until nothing is due. Returns the ids that it has claimed."""
        claimed, idle = [], 0
        while self.ship and idle < 2:
            flush_publisher()
            self.worker.execute(*(taken := self.worker.take()).values())
            claimed, idle = claimed + list(taken), 0 if taken else idle + 1
            assert len(claimed) < 50, "it spins"
        return claimed


MODEL = "class Item(BaseModel):\n    id: int\n"
DATACLASS = "@dataclass\nclass Item:\n    id: int\n"
TYPED_DICT = "class Item(TypedDict):\n    id: int\n"
NOTE, OUTER = "    note: str = ''\n", "class Box(BaseModel):\n    items: dict[str, list[Item]]\n"
OTHER = "class Other(BaseModel):\n    id: int\n"
COLOR = "class Color(Enum):\n    RED = 1\n"
RENAMING = "    @model_validator(mode='before')\n    def old(given): given.pop('note', None); return given\n"
