"""Which tasks a list or an export holds."""

import re
from typing import Annotated, Any, Literal, get_args
from unicodedata import normalize

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StringConstraints,
    TypeAdapter,
    ValidationError,
    WithJsonSchema,
)
from sqlalchemy import ColumnElement, func, true

from shared.fields import DayOrTime, RowId, Storable, Word, choices_in, first_second, last_second
from shared.tasks.repeats import RULES
from shared.tasks.tables import SEARCHED_TEXT, Task
from shared.users.tables import User
from taskflow import clock

MAX_WORDS = 10
StatusName = Literal["todo", "in_progress", "done"]
STATUSES: tuple[str, ...] = get_args(StatusName)

_ASSIGNEE: TypeAdapter[int | str] = TypeAdapter(Annotated[Literal["me", "none"], Word] | RowId)


def _statuses(value: Any) -> str:
    chosen = choices_in(value, STATUSES)
    return ",".join(each for each in STATUSES if each in chosen)


def _repeats(value: Any) -> str:
    return ",".join(dict.fromkeys(choices_in(value, [*RULES, "none"])))


def _assignee(value: Any) -> int | str:
    try:
        return _ASSIGNEE.validate_python(value)
    except ValidationError:
        raise ValueError("It must be a user's id, me or none") from None


def _few_words(text: str) -> str | None:
    if len(words := text.split()) > MAX_WORDS:
        raise ValueError(f"It may have at most {MAX_WORDS} words")
    return " ".join(words) or None


Search = Annotated[str, StringConstraints(max_length=200), Storable, AfterValidator(_few_words)]
Statuses = Annotated[str, BeforeValidator(_statuses)]
Repeats = Annotated[str, BeforeValidator(_repeats)]
Assignee = Annotated[int | str, BeforeValidator(_assignee), WithJsonSchema({"type": ["string", "integer"]})]


class TaskFilter(BaseModel):
    """It keeps `me` and bare dates as they were given. They get their meaning from the user who applies it."""

    model_config = ConfigDict(extra="forbid")

    q: Search | None = Field(None, description="Each of these words is in the title or the description, in any case.")
    status: Statuses | None = Field(None, description="`todo`, `in_progress` or `done`, or several with commas.")
    assigned_to: Assignee | None = Field(None, description="A user's id, `me` or `none`.")
    overdue: bool | None = Field(None, description="Past its due time, and not done.")
    due_after: DayOrTime | None = Field(None, description="Due at this time or later. A date starts in your zone.")
    due_before: DayOrTime | None = Field(None, description="Due at this time or earlier. A date ends in your zone.")
    repeat: Repeats | None = Field(None, description="A task's `repeat`, or `none`, or several with commas.")

    def statuses(self) -> list[str]:
        """Those that a task can have and still match."""
        named = self.status.split(",") if self.status else STATUSES
        return [each for each in named if not (self.overdue and each == "done")]

    def conditions(self, user: User) -> list[ColumnElement[bool]]:
        zone = clock.parse_zone(user.timezone)
        found = [SEARCHED_TEXT.regexp_match(_pattern(word)) for word in (self.q or "").split()]
        if len(statuses := self.statuses()) < len(STATUSES):
            found.append(Task.status.in_(statuses))
        if self.assigned_to:
            found.append(Task.assigned_to == assignee_id(self.assigned_to, user))
        if self.overdue:
            found.append(Task.due_at < clock.now())
        elif self.overdue is False:
            found.append((Task.status == "done") | Task.due_at.is_(None) | (Task.due_at >= clock.now()))
        if self.due_after:
            found.append(Task.due_at >= first_second(self.due_after, zone))
        if self.due_before:
            found.append(Task.due_at <= last_second(self.due_before, zone))
        if self.repeat:
            found.append(func.coalesce(Task.repeat, "none").in_(self.repeat.split(",")))
        return found


def assignee_id(given: int | str, user: User) -> int | None:
    return given if isinstance(given, int) else {"me": user.id, "none": None}[given]


def visible_to(user: User) -> ColumnElement[bool]:
    return true() if user.admin else (Task.created_by == user.id) | (Task.assigned_to == user.id)


def _pattern(word: str) -> str:
    """Each letter's cases are spelled out, since SQLite, and PostgreSQL in some locales, know only those of ASCII."""
    spellings = sorted({word, normalize("NFC", word), normalize("NFD", word)})
    return "|".join("".join(map(_in_any_case, re.findall("[Ss]{2}|.", each))) for each in spellings)


def _in_any_case(letter: str) -> str:
    if letter.casefold() == "ss":  # the capitals of ß
        return "(?:[Ss][Ss]|[ßẞ])"
    cases = {letter, letter.lower(), letter.upper(), letter.upper().lower(), *("ς" if letter in "σΣ" else "")}
    single = sorted(each for each in cases if len(each) == 1)
    return f"[{''.join(single)}]" if len(single) > 1 else re.escape(letter)
