import ssl
from datetime import timedelta
from email import message_from_string, policy

import pytest
import trustme
from aiosmtpd.smtp import AuthResult

from shared.mail.errors import MailRefused, MailServerUnreachable
from shared.mail.history import list_deliveries
from shared.mail.sending import PATIENT, render, send
from taskflow import job
from taskflow.database import reading
from tests.support.ledger import all_runs, run, work_off
from tests.support.mail_server import HANG_UP, MailServer, text_of
from tests.support.people import person
from tests.support.site import configure
from workers.jobs.welcome import welcome


def deliveries():
    with reading() as db:
        return [(each.recipient, each.status, each.answer) for each in list_deliveries(db, limit=99)[::-1]]


@pytest.fixture
def secure(tmp_path):
    """Starts a server that demands TLS and a login, and returns its URL with a place for the password."""
    authority, started = trustme.CA(), []
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    configure(SSL_CERT_FILE=tmp_path / "ca.pem")

    def check(_server, _session, _envelope, _mechanism, login):
        return AuthResult(
            success=(login.login, login.password) == (b"me@example.com", "p@ss/wörd".encode()), handled=False
        )

    def start(scheme, **options):
        starttls = {"tls_context": context, "require_starttls": True}
        tls = starttls if scheme == "smtp+starttls" else {"ssl_context": context, "auth_require_tls": False}
        excluded = "PLAIN" if scheme == "smtps" else "LOGIN"
        login = {"authenticator": check, "auth_required": True, "auth_exclude_mechanism": [excluded]}
        started.append(MailServer(**login | tls | options))
        return started[0], f"{scheme}://me%40example.com:{{}}@127.0.0.1:{started[0].port}"

    yield start
    started[0].stop()


@pytest.mark.filterwarnings("ignore:.*(login_data|Requiring AUTH)")
@pytest.mark.parametrize("scheme", ["smtp+starttls", "smtps"])
def test_tls_and_login_work_and_bad_credentials_lose_no_mail(secure, scheme):
    server, url = secure(scheme)
    configure(MAIL_URL=url.format("wrong"))
    run_id = welcome.dispatch(person().id)
    for _ in range(welcome.tries + 1):
        work_off()
    assert (run(run_id).state, run(run_id).failures) == ("queued", 0)
    assert "refused the credentials in MAIL_URL: 535" in run(run_id).reason

    configure(MAIL_URL=url.format("p%40ss%2Fw%C3%B6rd"))
    work_off()
    assert len(server.mails("ana@example.com")) == 1

    configure(SSL_CERT_FILE=None)
    with pytest.raises(MailServerUnreachable, match="CERTIFICATE_VERIFY_FAILED"):
        send(render("welcome", to="ana@example.com"))


def test_server_that_takes_only_oauth_is_named_and_its_relay_needs_no_login(secure, monkeypatch):
    monkeypatch.setattr(MailServer, "auth_XOAUTH2", lambda *_: None, raising=False)
    server, url = secure("smtp+starttls", auth_required=False, auth_exclude_mechanism=["PLAIN", "LOGIN"])
    configure(MAIL_URL=url.format("secret"))
    run_id = welcome.dispatch(person().id)
    work_off()
    assert (run(run_id).failures, "takes only OAuth" in run(run_id).reason) == (0, True)

    configure(MAIL_URL=f"smtp+starttls://127.0.0.1:{server.port}")
    work_off()
    assert len(server.mails("ana@example.com")) == 1


def test_password_is_never_sent_to_a_server_without_starttls(smtp):
    configure(MAIL_URL=f"smtp+starttls://me:secret@127.0.0.1:{smtp.port}")
    with pytest.raises(MailServerUnreachable, match="STARTTLS"):
        send(render("welcome", to="ana@example.com"))


def test_refusal_is_final_and_a_deferral_or_a_hang_up_is_tried_again(smtp):
    smtp.answers["a@example.com"] = ["550 No such user"] * 9
    smtp.answers["b@example.com"] = ["451 Later", "451 Later"]
    smtp.answers["d@example.com"] = [HANG_UP]
    ids = [welcome.dispatch(person(name).id) for name in "ABCD"]
    work_off()

    assert [(run(each).state, run(each).attempt) for each in ids] == [
        ("failed", 1),
        ("done", 3),
        ("done", 1),
        ("done", 2),
    ]
    assert [mail["To"] for mail in smtp.mails()] == [f"{name} <{name.lower()}@example.com>" for name in "BCD"]
    assert deliveries()[0] == ("a@example.com", "refused", "The recipient was refused: 550 No such user")
    assert all_runs(job="users:welcome:on_failure")[0].state == "done"


def test_patient_mail_outlasts_two_hours():
    waits = [PATIENT["backoff"][min(n, len(PATIENT["backoff"]) - 1)] for n in range(PATIENT["tries"] - 1)]
    assert timedelta(seconds=sum(waits)) > timedelta(hours=2)


def test_connection_is_reused_and_a_stale_one_costs_no_attempt(smtp):
    ana = person()
    for _ in range(3):
        send(render("welcome", to=ana))
    assert len(smtp.connections) == 1
    smtp.stop()
    smtp.start()
    send(render("welcome", to=ana))
    assert [status for _, status, _ in deliveries()] == ["sent"] * 4


def test_retry_resends_nothing_and_a_mail_keeps_its_message_id(smtp):
    ids = []

    @job("work")
    def work() -> None:
        for address in ("a@example.com", "a@example.com", "b@example.com"):
            mail = render("welcome", to=address)
            ids.append(mail.message_id)
            send(mail)

    smtp.answers["b@example.com"] = ["451 Later"]
    work.dispatch()
    work_off()
    assert ids[:3] == ids[3:] == [mail["Message-ID"] for mail in smtp.mails()]
    assert len(set(ids)) == 3
    assert all(mail["Date"].datetime and mail["Auto-Submitted"] == "auto-generated" for mail in smtp.mails())


@pytest.mark.parametrize(
    ("name", "address", "envelope"),
    [
        ("Zoë Müller-Łukasiewicz", "zoe@bücher.example.com", "zoe@xn--bcher-kva.example.com"),
        ("山田 太郎", "山田@example.com", "山田@example.com"),
        ('Eve" <eve@example.com>, "X', "a@example.com", "a@example.com"),
        ("=?utf-8?q?x=0D=0ABcc:_eve@example.com?=", "a@example.com", "a@example.com"),
        ("<script>alert(1)</script>", "a@example.com", "a@example.com"),
    ],
)
def test_names_and_addresses_arrive_intact_and_add_nothing(smtp, name, address, envelope):
    send(render("welcome", to=person(name, email=address)))
    [sent] = smtp.envelopes
    mail = message_from_string(sent.content.decode(), policy=policy.default)

    assert sent.rcpt_tos == [envelope]
    assert [(each.display_name, each.addr_spec) for each in mail["To"].addresses] == [(name, envelope)]
    assert "Bcc" not in mail
    assert f"Hello {name}," in text_of(mail)
    assert "<script>" not in text_of(mail, "html")


def test_international_address_is_refused_for_good_by_a_server_that_cannot_carry_it():
    server = MailServer(enable_SMTPUTF8=False)
    configure(MAIL_URL=server.url)
    with pytest.raises(MailRefused, match="SMTPUTF8"):
        send(render("welcome", to="山田@example.com"))
    server.stop()
