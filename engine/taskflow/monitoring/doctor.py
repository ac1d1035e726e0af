"""`taskflow doctor`: checks of an installation, each with its remedy."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from sqlalchemy import select
from sqlalchemy.exc import DBAPIError

from taskflow import clock
from taskflow.base.errors import Refused
from taskflow.base.redaction import redact
from taskflow.base.resources import has_temporary_folder
from taskflow.database import cause_of, reading
from taskflow.database.pools import Pool
from taskflow.database.schema import read_clock
from taskflow.hosting import Check, current_host, settings
from taskflow.hosting.extension import Finding, Problems
from taskflow.ledger.leases import BEAT, WORKER, clock_ahead, live_processes
from taskflow.migrations import pending_migrations
from taskflow.monitoring.alerts import alert_recipients, send_alert, webhook_findings
from taskflow.monitoring.findings import beat_findings, database_finding, database_findings, redis_findings
from taskflow.monitoring.stored_data import unreadable_runs, unreadable_steps
from taskflow.monitoring.vacuum import vacuum_findings
from taskflow.monitoring.worker_findings import UNSERVED, worker_findings
from taskflow.schedule.catalogue import all_entries
from taskflow.schedule.definitions import unknown_to_the_beats
from taskflow.schedule.registry import schedule

DEADLINE_SECONDS = 30
_TEST = Finding("test", "This is a test", "Someone ran `taskflow doctor --test-alert`.", "Nothing needs to be done.")


@dataclass(frozen=True)
class Result:
    check: str
    #: `ok`, `problem`, or `not checked` when it needs a database that is not ready.
    status: str
    problem: str | None = None
    fix: str | None = None


def examine() -> Iterator[Result]:
    ready, pool = True, Pool(DEADLINE_SECONDS)
    for name, check, needs_database in (*_CHECKS, *current_host().checks()):
        if needs_database and not ready:
            yield Result(name, "not checked")
            continue
        try:
            with current_host().context(), pool.in_use():
                problems = [Result(name, "problem", *problem) for problem in check()]
        except DBAPIError as error:
            finding = database_finding(error)
            problems = [Result(name, "problem", finding.cause, finding.remedy)]
        ready = ready and not (problems and check in (_database, _migrations))
        yield from problems or [Result(name, "ok")]


def send_test_alerts() -> Iterator[Result]:
    """One to each recipient, the way that a real one goes."""
    try:
        with Pool(DEADLINE_SECONDS).in_use(), reading() as db:
            recipients = alert_recipients(db)
    except DBAPIError:  # which `examine` reports
        yield Result("test alert", "not checked")
        return
    if not recipients:
        yield Result("test alert", "problem", *_nobody_to_alert())
    for recipient in recipients:
        name = f"test alert to {recipient}"
        try:
            send_alert(_TEST, clock.now(), recipient)
        except Exception as error:
            yield Result(name, "problem", redact(cause_of(error)), "Correct its address, or mend what it names.")
        else:
            yield Result(name, "ok")


def _settings() -> Problems:
    variable = settings().variable
    if settings().deployed and settings().queue_connection == "sync":
        yield f"{variable('queue_connection')} is sync, so jobs run inside requests.", "Unset it, and start workers."
    if settings().alert_emails and not current_host().send_mail:
        yield f"{variable('alert_emails')} is set, but no mail can be sent.", "Give TaskFlow a `send_mail`."


def _temporary_folder() -> Problems:
    if not has_temporary_folder():
        yield "There is no folder in which temporary files can be written.", "Set TMPDIR to one."


def _database() -> Problems:
    try:
        with reading() as db:
            db.execute(select(1))
    except (DBAPIError, OSError) as error:
        yield f"The database is unreachable: {cause_of(error)}", "Start it, or correct its URL."


def _migrations() -> Problems:
    try:
        if pending := pending_migrations():
            yield f"Migrations are pending: {'; '.join(pending)}.", "Run `taskflow migrate`."
    except Refused as error:
        yield str(error), "Run the doctor from that version."


def _told(findings: Iterable[Finding]) -> Problems:
    return ((each.cause, each.remedy) for each in findings)


def _clock() -> Problems:
    with reading() as db:
        db.connection()
        ahead = clock_ahead(clock.now(), read_clock(db), clock.now())
    if ahead:
        yield f"This host's clock and the database's are {abs(ahead):,} s apart.", "Run NTP on both."


def _vacuum() -> Problems:
    with reading() as db:
        yield from _told(vacuum_findings(db))


def _workers() -> Problems:
    with reading() as db:
        workers, findings = live_processes(db, WORKER), worker_findings(db)
        from_cron = any(beat.details.get("works") for beat in live_processes(db, BEAT))
    if not workers and not from_cron and settings().queue_connection != "sync":
        yield "No worker is alive.", "Start `taskflow queue:work`."
    yield from _told(each for each in findings if workers or each.key not in UNSERVED)


def _beats() -> Problems:
    with reading() as db:
        yield from _told(beat_findings(db))
        if live_processes(db, BEAT) and (unknown := unknown_to_the_beats(db, schedule.entries())):
            yield (
                f"The beat lacks these entries, or has other times for them: {', '.join(unknown[:10])}.",
                "Restart it with this code and these settings.",
            )


def _alerts() -> Problems:
    with reading() as db:
        if settings().deployed and not alert_recipients(db):
            yield _nobody_to_alert()
        yield from _told(webhook_findings(db))


def _nobody_to_alert() -> tuple[str, str]:
    webhook, emails = map(settings().variable, ("alert_webhook_url", "alert_emails"))
    return "Nobody would get an alert.", f"Set {webhook}, or {emails}."


def _added_entries() -> Problems:
    with reading() as db:
        for entry in all_entries(db).values():
            if entry.broken:
                yield f"The entry {entry.name!r} cannot run. {entry.broken}", "Remove it and add it again."


_CHECKS = [
    Check("settings", _settings, needs_database=False),
    Check("temporary folder", _temporary_folder, needs_database=False),
    Check("database", _database, needs_database=False),
    Check("migrations", _migrations),
    Check("writes", lambda: _told(database_findings())),
    Check("vacuum", _vacuum),
    Check("broker", lambda: _told(redis_findings()), needs_database=False),
    Check("clock", _clock),
    Check("workers", _workers),
    Check("beats", _beats),
    Check("alerts", _alerts),
    Check("stored runs", unreadable_runs),
    Check("recorded steps", unreadable_steps),
    Check("added entries", _added_entries),
]
