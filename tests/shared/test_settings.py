from pathlib import Path

import pytest

from shared.settings import settings
from taskflow.base.errors import BadInput
from tests.support.site import configure

KEY = "k" * 43


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("APP_KEY", None),
        ("APP_KEY", "hunter2"),
        ("APP_PREVIOUS_KEYS", f"{KEY},hunter2"),
        ("APP_URL", "example.com"),
        ("PORT", "eighty"),
        ("DATABASE_URL", "mysql://me:hunter2@db/x"),
        ("DATABASE_URL", "postgres://me:hunter2/x@db/x"),
        ("DATABASE_URL", "sqlite:///:memory:"),
        ("REDIS_URL", "localhost:6379"),
        ("QUEUE_CONNECTION", "redis"),
        ("QUEUE_CONNECTION", "sqs"),
        ("STORAGE_URL", "ftp://files"),
        ("MAIL_URL", "smtp://me:hunter2@mail.example.com"),
        ("MAIL_FROM", "nobody"),
        ("SCHEDULE_TIMEZONE", "Mars/Olympus"),
        ("LEASE_SECONDS", "0"),
        ("ALERT_EMAILS", "a@example.com, b"),
        ("TRUSTED_PROXIES", "-1"),
        ("REGISTRATION", "maybe"),
        *(("CORS_ORIGINS", each) for each in ("a.example", "https://a.example/app", "https://*.a.example", "null")),
        ("CORS_ORIGINS", "https://me:hunter2@a.example"),
    ],
)
def test_bad_value_is_refused_by_name_and_no_secret_is_quoted(name, value):
    configure(**{name: value})
    with pytest.raises(BadInput, match=name) as refusal:
        settings()
    assert "hunter2" not in str(refusal.value)


def test_production_names_everything_that_it_lacks():
    configure(APP_ENV=None, MAIL_URL=None)
    with pytest.raises(BadInput, match="APP_URL, DATABASE_URL, STORAGE_URL, MAIL_URL, MAIL_FROM must be set"):
        settings()


def test_defaults_follow_from_other_settings():
    assert (settings().queue_connection, settings().registration) == ("database", "open")
    deployed = {"APP_URL": "https://example.com/", "STORAGE_URL": "files", "MAIL_FROM": "a@example.com"}
    configure(APP_ENV="staging", DATABASE_URL="postgres://db/x", REDIS_URL="rediss://cache", **deployed)
    assert (settings().queue_connection, settings().registration) == ("redis", "closed")
    assert (settings().database_url, settings().app_url) == ("postgresql+psycopg://db/x", "https://example.com")


def test_env_file_from_windows_reads_like_a_clean_one():
    configure(APP_ENV=None, APP_KEY=None, PORT=4000)
    lines = ["APP_ENV = Local ", f'export app_key="{KEY}"', "", "# note", "PORT=5000", "REDIS_URL="]
    lines += ["SCHEDULE_TIMEZONE=europe/berlin  # ours", "MAIL_FROM=Zoë <a$b@example.com>"]
    Path(".env").write_bytes("\r\n".join(lines).encode("utf-8-sig"))

    assert (settings().app_env, settings().app_key, settings().redis_url) == ("local", KEY, None)
    assert (settings().schedule_timezone, settings().mail_from) == ("Europe/Berlin", "Zoë <a$b@example.com>")
    assert settings().port == 4000, "the environment wins"


@pytest.mark.parametrize(
    ("content", "cause"), [("PORT=1".encode("utf-16"), "not UTF-8"), (b"A=1\nREDIS_URL: redis://x\n", "line 2")]
)
def test_env_file_that_cannot_be_read_says_why(content, cause):
    Path(".env").write_bytes(content)
    with pytest.raises(BadInput, match=cause):
        settings()


def test_settings_show_no_secret_when_printed():
    assert settings().app_key not in f"{settings()} {settings()!r}"
