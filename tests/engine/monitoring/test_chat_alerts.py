"""Alerts in the forms that chat tools accept, and the doctor's test alert."""

import json

import pytest

from shared.mail.sending import outbox
from taskflow import clock
from taskflow.hosting.extension import Finding
from taskflow.monitoring.alerts import WEBHOOK, send_alert
from tests.support.chat_tools import DISCORD, TOOLS, ChatTools
from tests.support.site import configure

MARKUP = (
    "@everyone x@here <!channel> <users/all> <@&1> <@U1> *a* _b_ ~~c~~ `d` ||e|| [f](http://example.com) "
    '<http://example.com|g> <a href="http://example.com">h</a> &amp; \\* ana@example.com '
    "<at>Ana</at> {{DATE(2027-01-01T00:00:00Z)}}"
)
LINK = "http://localhost:3000/ops/runs?state=failed"
each_tool = pytest.mark.parametrize("path", TOOLS, ids=[each.__name__ for each in TOOLS.values()])


@pytest.fixture
def chat():
    with ChatTools() as running:
        yield running


def alert(chat, path, cause, **options):
    configure(ALERT_WEBHOOK_URL=chat.url(path))
    finding = Finding("failures", "Runs have failed", cause, "Mend it.", "/runs?state=failed")
    send_alert(finding, clock.now(), WEBHOOK, **options)
    return chat.shown[-1]


@each_tool
def test_users_text_is_shown_as_it_is_and_mentions_nobody(chat, path):
    shown = alert(chat, path, MARKUP)
    assert f"{MARKUP} Mend it." in shown
    assert shown.endswith(LINK)
    assert "Recovered: Runs have failed" in alert(chat, path, MARKUP, recovered=True)
    assert chat.markup == []


@each_tool
@pytest.mark.parametrize("letter", ["a", "<", "\N{FIRE}"])
def test_long_cause_is_shortened_and_leaves_the_remedy_and_the_link(chat, path, letter):
    shown = alert(chat, path, letter * 50_000)
    assert f"{letter * 500}… Mend it." in shown
    assert shown.endswith(LINK)


def sent_by_doctor(taskflow, *flags):
    # It exits 1 in any case, since no worker is alive.
    results = json.loads(taskflow("doctor", "--json", *flags, code=1))
    return {each["check"]: each["problem"] for each in results if each["check"].startswith("test alert")}


def test_doctor_sends_a_test_alert_when_asked_and_says_how_each_fared(chat, taskflow):
    assert sent_by_doctor(taskflow, "--test-alert") == {"test alert": "Nobody would get an alert."}
    configure(ALERT_WEBHOOK_URL=chat.url(DISCORD), ALERT_EMAILS="ops@example.com")
    assert (sent_by_doctor(taskflow), chat.shown, outbox) == ({}, [], [])

    fared = sent_by_doctor(taskflow, "--test-alert")
    assert fared == {"test alert to webhook": None, "test alert to ops@example.com": None}
    assert "Nothing needs to be done." in chat.shown[0]
    assert [mail["Subject"] for mail in outbox] == ["[TaskFlow] Alert: This is a test"]

    chat.refusal = (404, '{"message": "Unknown Webhook"}')
    assert "Unknown Webhook" in sent_by_doctor(taskflow, "--test-alert")["test alert to webhook"]
    assert len(outbox) == 2
