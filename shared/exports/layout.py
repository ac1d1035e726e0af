"""How an export's file is laid out."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, WithJsonSchema

from shared.fields import Zone, choices_in

DEFAULT_COLUMNS = ("id", "title", "description", "status", "creator", "assignee", "due_at", "created_at")
COLUMNS = (*DEFAULT_COLUMNS, "updated_at", "creator_id", "assignee_id", "remind_at", "repeat")
#: The columns that people have typed, those that hold one of a few words, and those that hold a time.
TEXTS = ("title", "description", "creator", "assignee")
WORDS = ("status", "repeat")
TIMES = ("due_at", "created_at", "updated_at", "remind_at")
_SEPARATORS = {",": ",", "comma": ",", ";": ";", "semicolon": ";", "\t": "\t", "\\t": "\t", "tab": "\t"}


def _columns(value: Any) -> list[str]:
    chosen = choices_in(value, COLUMNS)
    if len(set(chosen)) < len(chosen):
        raise ValueError("It must name each column only once")
    return chosen


def _separator(value: Any) -> str:
    if found := _SEPARATORS.get(str(value).strip(" ").lower()):
        return found
    raise ValueError("It must be a comma, a semicolon or a tab")


Columns = Annotated[
    list[str], BeforeValidator(_columns), WithJsonSchema({"type": "array", "items": {"enum": list(COLUMNS)}})
]
Separator = Annotated[Literal[",", ";", "\t"], BeforeValidator(_separator)]


class Layout(BaseModel):
    model_config = ConfigDict(extra="forbid")

    columns: Columns | None = Field(None, description="In the file's order. Without it, the format's usual ones.")
    separator: Separator = Field(",", description="For `csv`. Excel expects `;` in much of Europe.")
    timezone: Zone = Field("UTC", description="The zone of the file's times.")
