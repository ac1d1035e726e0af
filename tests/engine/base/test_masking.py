"""Which values are secrets, and finding them again in a text."""

import html
import json
import shlex
from dataclasses import dataclass
from itertools import count
from urllib.parse import quote, quote_plus, urlsplit

import pytest
from pydantic import AnyUrl, BaseModel, SecretBytes, SecretStr
from sqlalchemy import make_url

from taskflow.base.masking import masked, secrets_among

AWKWARD = "p\\a's\"s w+rd/é%41&\N{KEY}\tend"
URL = "postgresql://ana:hunter2@db/shop"


@dataclass(slots=True)
class Login:
    user: str
    password: str


class Account(BaseModel):
    phrase: SecretStr


@pytest.mark.parametrize(
    "named",
    [
        {"password": "hunter2"},
        {"phrase": SecretStr("hunter2")},
        {"phrase": SecretBytes(b"hunter2")},
        {"token": b"hunter2"},
        {"logins": [Login("ana", "hunter2")]},
        {"accounts": ({"first": Account(phrase="hunter2")},)},
        {"headers": {"Authorization": "Bearer hunter2"}},
        {"command": "mysql -phunter2 shop"},
        {"link": "https://example.com/file?sig=hunter2&page=1"},
        {"dsn": "redis://:hunter%32@cache"},
        *({"dsn": kind(URL)} for kind in (str, SecretStr, AnyUrl, urlsplit, make_url)),
    ],
)
def test_secret_is_found_among_live_values(named):
    found = secrets_among(named | {"user": "ana-lopez", "max_tokens": 5000})
    assert ("hunter2" in found, {"ana", "ana-lopez", "5000"} & {*found}) == (True, set())


def test_search_for_secrets_is_bounded_and_leaves_its_values_alone():
    class Broken(dict):
        def items(self):
            raise RuntimeError

    numbers, loop = count(), []
    loop.append(loop)
    named = {"broken": Broken(), "numbers": numbers, "rows": [{}] * 100_000 + [{"token": "too far"}], "loop": loop}
    assert secrets_among(named | {"login": Login("ana", "hunter2"), "pin": 4815}) == ["4815", "hunter2"]
    assert next(numbers) == 0


@pytest.mark.parametrize(
    ("escape", "shown"),
    [
        (repr, "'***'"),
        (ascii, "'***'"),
        (json.dumps, '"***"'),
        (lambda text: repr(text.encode()), "b'***'"),
        (lambda text: repr(json.dumps(text)), "'\"***\"'"),
        (quote, "***"),
        (quote_plus, "***"),
        (lambda text: quote(text, safe="'/&+").lower(), "***"),
        (lambda text: quote(json.dumps(text)), "%22***%22"),
        (html.escape, "***"),
        (shlex.quote, "'***'"),
    ],
)
def test_secret_is_masked_in_escaped_forms(escape, shown):
    assert masked(rf"C:\new%20 {escape(AWKWARD)} \t%41", [AWKWARD]) == rf"C:\new%20 {shown} \t%41"


def test_secret_is_masked_where_a_text_has_cut_it():
    secret = "abcdefghijklmnopqrstuvwxyz"
    assert masked(f"input_value='{secret[:10]}...{secret[-9:]}'", [secret]) == "input_value='***...***'"
    assert masked(f"Got {secret[:12]} Run 8 is failed: {secret[:9]}", [secret]) == "Got *** Run 8 is failed: ***"


def test_secret_is_masked_as_a_number_or_a_key_but_not_inside_another_number():
    value = {"pin": 4815, "echo": 4815, "said": "4815 of 148150", "total": 48150, "by": {"hunter2": 1}}
    shown = {"pin": "***", "echo": "***", "said": "*** of 148150", "total": 48150, "by": {"***": 1}}
    assert masked(value, ["hunter2"]) == shown


def test_any_number_of_secrets_is_masked():
    secrets = [f"word-{number:04}" for number in range(3000)]
    assert masked(" ".join(secrets), secrets) == " ".join(["***"] * 3000)
