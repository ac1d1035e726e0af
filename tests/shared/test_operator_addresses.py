"""The addresses that an operator gives, as a mail server receives them."""

import pytest

from shared.settings import settings
from taskflow.base.errors import BadInput
from taskflow.database import reading
from taskflow.monitoring.alerts import alert_recipients
from taskflow.schedule import operations, schedule
from tests.support.ledger import work_off
from tests.support.site import configure


@pytest.mark.parametrize(
    ("given", "name", "header"),
    [
        ("root@localhost", "", b"root@localhost"),
        ("Acme, Inc. <root@localhost>", "Acme, Inc.", b'"Acme, Inc." <root@localhost>'),
        ('"Acme, Inc." <root@localhost>', "Acme, Inc.", b'"Acme, Inc." <root@localhost>'),
        ("'Acme, Inc.'<root@localhost>", "Acme, Inc.", b'"Acme, Inc." <root@localhost>'),
        ('Ops: "A", B; <root@localhost>', 'Ops: "A", B;', rb'"Ops: \"A\", B;" <root@localhost>'),
        ("root@localhost (Doe, Jane)", "Doe, Jane", b'"Doe, Jane" <root@localhost>'),
        ("Müller, Zoë <root@localhost>", "Müller, Zoë", b"=?utf-8?"),
    ],
)
def test_output_mail_reaches_root_at_localhost_from_a_name_with_a_comma(smtp, given, name, header):
    configure(MAIL_FROM=given)
    schedule.call(lambda: print("hi")).name("it").daily().email_output_to("root@localhost")
    operations.trigger("it")
    work_off()
    [envelope], [mail] = smtp.envelopes, smtp.mails()
    assert (envelope.mail_from, envelope.rcpt_tos) == ("root@localhost", ["root@localhost"])
    assert envelope.content.startswith(b"From: " + header)
    assert [(each.display_name, each.addr_spec) for each in mail["From"].addresses] == [(name, "root@localhost")]


def test_alert_addresses_may_be_local_or_have_a_quoted_name():
    configure(ALERT_EMAILS='root@localhost; "Doe, Jane" <jane@example.com>, Ops: night <ops@example.com>,')
    with reading() as db:
        assert alert_recipients(db) == ["root@localhost", "jane@example.com", "ops@example.com"]


@pytest.mark.parametrize("given", ["a@example.com, b@example.com", "a@example.com, Bo <b@example.com>", "Acme, Inc."])
def test_sender_must_be_one_address(given):
    configure(MAIL_FROM=given)
    with pytest.raises(BadInput, match=r"MAIL_FROM holds .* not one mail address"):
        settings()
