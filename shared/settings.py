"""Settings, read once from the environment and then from `.env`."""

import os
import re
from email.utils import parseaddr
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from dotenv.parser import parse_stream
from pydantic import AfterValidator, BeforeValidator, Field, ValidationError, model_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from shared.clock import parse_zone
from shared.errors import BadInput

ENV_FILE = Path(".env")
NEEDED_WHEN_DEPLOYED = ("app_url", "database_url", "storage_url", "mail_url", "mail_from")


def _url(text: str, *schemes: str) -> str:
    """Check a URL without ever quoting it, since it may hold a password."""
    scheme, separator, rest = text.partition("://")
    if not separator or scheme.lower() not in schemes:
        raise ValueError("must start with " + " or ".join(f"{each}://" for each in schemes))
    try:
        _ = urlsplit(text).port
    except ValueError:
        raise ValueError("has a bad host or port; percent-encode any / # ? or @ in a password") from None
    return f"{scheme.lower()}://{rest}"


def _server_url(text: str, *schemes: str) -> str:
    url = _url(text, *schemes)
    if not urlsplit(url).hostname:
        raise ValueError("names no host")
    return url


def _database_url(text: str) -> str:
    scheme, _, rest = _url(text, "postgresql", "postgres", "postgresql+psycopg", "sqlite").partition("://")
    if scheme != "sqlite":
        return f"postgresql+psycopg://{rest}"
    if not rest.startswith("/") or rest in ("/", "/:memory:"):
        raise ValueError("must name a file that all processes share, as in sqlite:///storage/taskflow.db")
    return f"sqlite:///{Path(rest[1:]).expanduser().absolute()}"


def _storage_url(text: str) -> str:
    if "://" in text:
        return _server_url(text, "s3").rstrip("/")
    return str(Path(text).expanduser().absolute())


def _mail_url(text: str) -> str:
    if text.lower() == "memory://":
        return "memory://"
    url = _server_url(text, "smtp", "smtp+starttls", "smtps")
    if url.startswith("smtp://") and urlsplit(url).username:
        raise ValueError("would send its password in clear; use smtp+starttls:// or smtps://")
    return url


def _address(text: str) -> str:
    if not text.isprintable() or not re.fullmatch(r"[^@\s]+@[^@\s]+", parseaddr(text)[1]):
        raise ValueError(f"holds {text!r}, which is not a mail address")
    return text


def _key(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_-]{43}=?", text):
        raise ValueError("must be a key that `taskflow key:generate` printed")
    return text.rstrip("=")


def _split(value: Any) -> Any:
    return re.findall(r"[^,;\s](?:[^,;]*[^,;\s])?", value) if isinstance(value, str) else value


Lower = BeforeValidator(str.lower)
Commas = BeforeValidator(_split)
Key = Annotated[str, AfterValidator(_key)]
Address = Annotated[str, AfterValidator(_address)]
WebUrl = Annotated[str, AfterValidator(lambda text: _server_url(text, "https", "http"))]
RedisUrl = Annotated[str, AfterValidator(lambda text: _server_url(text, "redis", "rediss"))]


class Settings(BaseSettings):
    model_config = SettingsConfigDict(extra="ignore", hide_input_in_errors=True)

    app_env: Annotated[str, Lower] = "production"
    app_key: Key
    app_previous_keys: Annotated[list[Key], NoDecode, Commas] = []
    app_url: Annotated[WebUrl, AfterValidator(lambda url: url.rstrip("/"))] = "http://localhost:3000"
    port: int = Field(3000, ge=1, le=65535)
    database_url: Annotated[str, AfterValidator(_database_url)] = "sqlite:///storage/taskflow.db"
    redis_url: RedisUrl | None = None
    queue_connection: Annotated[Literal["redis", "database", "sync"], Lower] = "database"
    storage_url: Annotated[str, AfterValidator(_storage_url)] = "storage/app"
    mail_url: Annotated[str, AfterValidator(_mail_url)] | None = None
    mail_from: Address = "TaskFlow <taskflow@example.com>"
    schedule_timezone: Annotated[str, AfterValidator(lambda name: parse_zone(name).key)] = "UTC"
    lease_seconds: float = Field(15, ge=1, le=3600)
    history_days: int = Field(7, ge=1, le=3650)
    failed_history_days: int = Field(30, ge=1, le=3650)
    alert_emails: Annotated[list[Address], NoDecode, Commas] = []
    alert_webhook_url: WebUrl | None = None
    heartbeat_url: WebUrl | None = None
    trusted_proxies: int = Field(0, ge=0, le=10)
    registration: Annotated[Literal["open", "closed"], Lower] = "closed"
    taskflow_modules: Annotated[list[str], NoDecode, Commas] = []
    log_format: Annotated[Literal["auto", "text", "json"], Lower] = "auto"
    log_level: Annotated[Literal["debug", "info", "warning", "error"], Lower] = "info"

    @property
    def deployed(self) -> bool:
        """Whether real people depend on this installation, so that no convenient default may apply."""
        return self.app_env not in ("local", "testing")

    def __repr_args__(self) -> list[tuple[str, str]]:
        # Keys and URLs stay out of logs and error trackers.
        return [("app_env", self.app_env)]

    @model_validator(mode="before")
    @classmethod
    def _drop_blanks(cls, values: dict[str, Any]) -> dict[str, Any]:
        stripped = {name: each.strip() if isinstance(each, str) else each for name, each in values.items()}
        return {name: each for name, each in stripped.items() if each != ""}

    @model_validator(mode="after")
    def _relate(self) -> Self:
        given = set(self.model_fields_set)
        if self.deployed and (missing := [name.upper() for name in NEEDED_WHEN_DEPLOYED if name not in given]):
            raise ValueError(f"{', '.join(missing)} must be set when APP_ENV is {self.app_env}")
        if self.queue_connection == "redis" and not self.redis_url:
            raise ValueError("REDIS_URL must be set when QUEUE_CONNECTION is redis")
        if "queue_connection" not in given and self.redis_url:
            self.queue_connection = "redis"
        if "registration" not in given and not self.deployed:
            self.registration = "open"
        if "app_url" not in given:
            self.app_url = f"http://localhost:{self.port}"
        return self


@cache
def settings() -> Settings:
    load_env_file()
    try:
        return Settings()
    except ValidationError as error:
        raise BadInput(" ".join(_explain(each) for each in error.errors())) from None


def load_env_file() -> None:
    """Copy `.env` into the environment, where the AWS client and the user's own jobs look too."""
    if not ENV_FILE.is_file():
        return
    try:
        with ENV_FILE.open(encoding="utf-8-sig") as file:
            lines = list(parse_stream(file))
    except UnicodeDecodeError:
        raise BadInput(".env is not UTF-8 text. Save it again as UTF-8.") from None
    values = {}
    for line in lines:
        if line.error or (line.key and (line.value is None or "\0" in line.original.string)):
            raise BadInput(f".env, line {line.original.line}: expected NAME=value.")
        if line.key and line.value is not None:
            values[line.key.upper() if line.key.lower() in Settings.model_fields else line.key] = line.value
    os.environ.update({name: value for name, value in values.items() if not os.environ.get(name)})


def _explain(problem: Any) -> str:
    message = str(problem["msg"]).removeprefix("Value error, ").rstrip(".")
    if not problem["loc"]:
        return f"{message}."
    name = str(problem["loc"][0]).upper()
    if problem["type"] == "missing":
        return f"{name} is not set. `taskflow key:generate` prints one."
    if message.startswith("Input "):
        return f"{name} {message.removeprefix('Input ')}."
    return f"{name} {message}."
