"""The engine's settings, and the variables that they are read from."""

import re
from collections.abc import Mapping
from email.utils import parseaddr, quote
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from taskflow.base import options
from taskflow.base.errors import BadInput
from taskflow.clock import parse_zone
from taskflow.hosting import urls

_QUOTED = r'"(?:[^"\\]|\\.)*"'


def _address(text: str) -> str:
    """One address, with or without a name. A name gets the quotes without which `parseaddr` would split it."""
    spelled = text
    if named := re.fullmatch(r"([^<>]*[^<>\s])\s*(<[^<>]*>)", text):
        name = named[1][1:-1] if re.fullmatch("'.*'", named[1]) else named[1]
        is_list = re.search(r"@\S*\s*[,;]", name)
        if re.search(r'[,;:@()\[\]"]', name) and not re.fullmatch(_QUOTED, name) and not is_list:
            spelled = f'"{quote(name)}" {named[2]}'
    several = len(_split_addresses(spelled)) > 1
    if several or not text.isprintable() or not re.fullmatch(r"[^@\s]+@[^@\s]+", parseaddr(spelled)[1]):
        raise ValueError(f"holds {text!r}, which is not {'one' if several else 'a'} mail address")
    return spelled


def _split_addresses(value: Any) -> Any:
    """A comma between quotes or parentheses belongs to a name."""
    if not isinstance(value, str):
        return value
    return [each.strip() for each in re.findall(rf"(?:{_QUOTED}|\([^()]*\)|[^,;])+", value) if each.strip()]


def _key(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_-]{43}=?", text):
        raise ValueError("must be a key that `taskflow key:generate` printed")
    return text.rstrip("=")


def _size(value: Any) -> int | None:
    try:
        return None if value is None else options.size("", value)
    except BadInput as error:
        raise ValueError(str(error).strip()) from None


def _split(value: Any) -> Any:
    return re.findall(r"[^,;\s](?:[^,;]*[^,;\s])?", value) if isinstance(value, str) else value


Lower = BeforeValidator(lambda value: str(value).lower())
Commas = BeforeValidator(_split)
Key = Annotated[str, AfterValidator(_key)]
Address = Annotated[str, AfterValidator(_address)]
WebUrl = Annotated[str, AfterValidator(lambda url: urls.server_url(url, "https", "http"))]
BaseUrl = Annotated[WebUrl, AfterValidator(lambda url: url.rstrip("/"))]


class Settings(BaseModel):
    """A host may add fields in a subclass, and give them other variables."""

    model_config = ConfigDict(hide_input_in_errors=True, validate_default=True)

    app_env: Annotated[str, Lower] = "production"
    app_key: Key
    app_previous_keys: Annotated[list[Key], Commas] = []
    app_url: BaseUrl | None = None
    database_url: Annotated[str, AfterValidator(urls.database_url)] | None = None
    redis_url: Annotated[str, AfterValidator(urls.redis_url)] | None = None
    queue_connection: Annotated[Literal["redis", "database", "sync"], Lower] = "database"
    schedule_timezone: Annotated[str, AfterValidator(lambda name: parse_zone(name).key)] = "UTC"
    lease_seconds: float = Field(15, ge=1, le=3600)
    worker_async_runs: int | None = Field(None, ge=1, le=100_000)
    worker_max_memory: Annotated[int | None, BeforeValidator(_size)] = None
    history_days: int = Field(7, ge=1, le=3650)
    failed_history_days: int = Field(30, ge=1, le=3650)
    alert_emails: Annotated[list[Address], BeforeValidator(_split_addresses)] = []
    alert_webhook_url: WebUrl | None = None
    heartbeat_url: WebUrl | None = None
    modules: Annotated[list[str], Commas] = []
    log_format: Annotated[Literal["auto", "text", "json"], Lower] = "auto"
    log_level: Annotated[Literal["debug", "info", "warning", "error"], Lower] = "info"

    @classmethod
    def variable(cls, field: str) -> str:
        """The name under which a person sets this field."""
        return f"TASKFLOW_{field.removeprefix('app_').upper()}"

    def key_variables(self) -> tuple[str, str]:
        """Where a person keeps the key, and those before it."""
        return self.variable("app_key"), self.variable("app_previous_keys")

    @classmethod
    def variables(cls) -> dict[str, str]:
        """Each field, by its variable."""
        return {cls.variable(field): field for field in cls.model_fields}

    @classmethod
    def read(cls, *sources: Mapping[str, Any]) -> Self:
        """A later source wins. A blank value counts as not set."""
        fields = cls.variables()
        given = ((name.upper(), value) for source in sources for name, value in source.items())
        stripped = ((name, value.strip() if isinstance(value, str) else value) for name, value in given)
        values = {fields[name]: value for name, value in stripped if name in fields and value not in ("", None)}
        try:
            return cls(**values)
        except ValidationError as error:
            raise BadInput(" ".join(map(cls._explain, error.errors()))) from None

    @property
    def deployed(self) -> bool:
        """Whether real people depend on this installation, so that no convenient default may apply."""
        return self.app_env not in ("local", "testing")

    def required_database_url(self) -> str:
        """For a host with no engine. A default would quietly keep the runs where no other process looks."""
        if self.database_url is None:
            raise BadInput(
                "No database is named. Set TASKFLOW_APP to an app that has a TaskFlow, or DJANGO_SETTINGS_MODULE to a "
                f"project that has taskflow.django, or set {self.variable('database_url')}."
            )
        return self.database_url

    def __repr_args__(self) -> list[tuple[str, str]]:
        # Keys and URLs stay out of logs and error trackers.
        return [("app_env", self.app_env)]

    @model_validator(mode="after")
    def _choose_the_driver(self) -> Self:
        if self.queue_connection == "redis" and not self.redis_url:
            url, driver = map(self.variable, ("redis_url", "queue_connection"))
            raise ValueError(f"{url} must be set when {driver} is redis")
        if "queue_connection" not in self.model_fields_set and self.redis_url:
            self.queue_connection = "redis"
        return self

    @classmethod
    def _explain(cls, problem: Any) -> str:
        message = str(problem["msg"]).removeprefix("Value error, ").rstrip(".")
        if not problem["loc"]:
            return f"{message}."
        name = cls.variable(str(problem["loc"][0]))
        if problem["type"] == "missing":
            return f"{name} is not set. `taskflow key:generate` prints one."
        return f"{name} {message.removeprefix('Input ')}."
