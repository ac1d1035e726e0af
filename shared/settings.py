"""The service's settings, read once from the environment and then from `.env`."""

import os
from functools import cache
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from shared import urls
from shared.env_file import read_env_file
from taskflow import BadInput, hosting
from taskflow.hosting import Address, BaseUrl, Lower

NEEDED_WHEN_DEPLOYED = ("app_url", "database_url", "storage_url", "mail_url", "mail_from")


class Settings(hosting.Settings):
    app_url: BaseUrl = "http://localhost:3000"
    database_url: Annotated[str, AfterValidator(urls.database_url)] = "sqlite:///storage/taskflow.db"
    port: int = Field(3000, ge=1, le=65535)
    storage_url: Annotated[str, AfterValidator(urls.storage_url)] = "storage/app"
    mail_url: Annotated[str, AfterValidator(urls.mail_url)] | None = None
    mail_from: Address = "TaskFlow <taskflow@example.com>"
    trusted_proxies: int = Field(0, ge=0, le=10)
    cors_origins: Annotated[tuple[str, ...], BeforeValidator(urls.origins)] = ()
    registration: Annotated[Literal["open", "closed"], Lower] = "closed"

    @classmethod
    def variable(cls, field: str) -> str:
        return "TASKFLOW_MODULES" if field == "modules" else field.upper()

    @model_validator(mode="after")
    def _relate(self) -> Self:
        given = set(self.model_fields_set)
        if self.deployed and (missing := [name.upper() for name in NEEDED_WHEN_DEPLOYED if name not in given]):
            raise ValueError(f"{', '.join(missing)} must be set when APP_ENV is {self.app_env}")
        if "registration" not in given and not self.deployed:
            self.registration = "open"
        if "app_url" not in given:
            self.app_url = f"http://localhost:{self.port}"
        return self


@cache
def settings() -> Settings:
    load_env_file()
    return Settings.read(os.environ)


def load_env_file() -> None:
    """Copy `.env` into the environment, where the AWS client and the user's own jobs look too."""
    for name, value in read_env_file([name.lower() for name in Settings.variables()]).items():
        try:
            os.environ[name] = value
        except UnicodeEncodeError:
            raise BadInput(f"{name} in .env has letters that this locale lacks. Set LC_ALL=C.UTF-8.") from None
