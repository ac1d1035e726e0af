"""What the routes under /api/v1 share: maintenance mode, the caller, and pages."""

from collections.abc import Callable, Collection, Sequence
from typing import Annotated, Any, Protocol, TypeVar

from apiflask import APIBlueprint
from flask import g, request
from pydantic import BaseModel, ConfigDict, Field, model_validator

from api.credentials import bearer_token
from api.errors import Problem, retry_after
from shared.errors import Invalid
from shared.fields import Storable
from shared.users.tables import User
from shared.users.tokens import API, Bearer, bearer_of
from taskflow.database import reading
from taskflow.database.schema import MAX_ID
from taskflow.schedule.operations import is_down

MAX_PAGE = 1000
Secret = Annotated[str, Field(max_length=2000), Storable]
Next = Annotated[str | None, Field(description="The `cursor` of the next page. It is null on the last.")]


class HasId(Protocol):
    @property
    def id(self) -> Any: ...


Row = TypeVar("Row", bound=HasId)


class Output(BaseModel):
    model_config = ConfigDict(from_attributes=True)


class Paging(BaseModel):
    model_config = ConfigDict(extra="forbid")

    limit: int = Field(50, ge=1, le=MAX_PAGE, description="The most that a page holds.")

    @model_validator(mode="before")
    @classmethod
    def _drop_blanks(cls, query: dict[str, str]) -> dict[str, str]:
        return {name: value for name, value in query.items() if value.strip()}

    def fetch(
        self, rows: Callable[[int], Sequence[Row]], cursor_after: Callable[[Row], str] = lambda last: str(last.id)
    ) -> tuple[Sequence[Row], str | None]:
        """The page and the cursor after it. One more row is read, so that the last page has no cursor."""
        found = rows(self.limit + 1)
        return found[: self.limit], cursor_after(found[self.limit - 1]) if len(found) > self.limit else None


class PageQuery(Paging):
    cursor: int = Field(0, ge=0, le=MAX_ID, description="The `next` of the page before.")


def api_blueprint(name: str, *, needs_token: bool = True, scopes: Collection[str] = (API,)) -> APIBlueprint:
    blueprint = APIBlueprint(name, __name__, url_prefix="/api/v1")

    @blueprint.before_request
    def admit() -> None:
        with reading() as db:
            # A token that has leaked must be ended now, or it works again when maintenance is over.
            if request.endpoint != "auth.logout" and is_down(db):
                raise Problem(503, "TaskFlow is down for maintenance.", retry_after(60))
            if needs_token:
                g.bearer = bearer_of(db, bearer_token(), scopes)
        _refuse_what_would_be_ignored()

    return blueprint


def _refuse_what_would_be_ignored() -> None:
    if request.method in ("POST", "PATCH") and request.args:
        raise Invalid("query", "This route reads its fields from a JSON body, not from the query string.")
    for name, values in request.args.lists():
        if len(set(values)) > 1:
            raise Invalid(name[:60], "It takes one value, and was given several.")


def bearer() -> Bearer:
    found: Bearer = g.bearer
    return found


def caller() -> User:
    return bearer().user
