import json
import logging
import select
from types import SimpleNamespace

from taskflow.hosting import logs
from taskflow.hosting.logs import Formatter, RunFormatter, log_context
from taskflow.hosting.logs.background import BackgroundLog, flush_log
from tests.support.waiting import wait_for


def line(message, *, as_json):
    return Formatter(as_json=as_json).format(logging.makeLogRecord({"msg": message, "levelname": "INFO"}))


def test_json_line_carries_the_ids_and_no_password():
    with log_context(request_id="r1", run_id=7):
        logged = json.loads(line("cannot reach redis://:hunter2@cache/0", as_json=True))
    assert (logged["request_id"], logged["run_id"]) == ("r1", 7)
    assert logged["message"] == "cannot reach redis://:***@cache/0"


def test_time_is_in_utc_to_the_millisecond():
    records = [logging.makeLogRecord({"msg": "", "levelname": "INFO", "created": it}) for it in (86399.0075, 86400.5)]
    times = [Formatter(as_json=False).format(each).split()[0] for each in records]
    assert times == ["1970-01-01T23:59:59.007Z", "1970-01-02T00:00:00.500Z"]


def test_line_from_the_background_reaches_the_apps_handlers_whole(caplog):
    log, error = BackgroundLog("taskflow.tested"), OSError("No")
    caplog.set_level(logging.WARNING, "taskflow.tested")
    log.info("Below the level.")
    log.error("Run %d.", 7, exc_info=error, extra={"job": "ship"})
    flush_log()
    [record] = wait_for(lambda: [each for each in caplog.records if each.name == "taskflow.tested"])
    assert (record.getMessage(), record.levelname, record.job, record.exc_info[1]) == ("Run 7.", "ERROR", "ship", error)


def test_lines_that_are_written_together_share_no_fields(caplog):
    log = BackgroundLog("taskflow.tested")
    log.warning("Run %d.", 7, extra={"job": "ship"})
    log.warning("%s", {"a": 1})
    log.error("Another level.")
    flush_log()
    records = [each for each in caplog.records if each.name == "taskflow.tested"]
    assert [(it.getMessage(), it.levelname, getattr(it, "job", None)) for it in records] == [
        ("Run 7.", "WARNING", "ship"),
        ("{'a': 1}", "WARNING", None),
        ("Another level.", "ERROR", None),
    ]


def test_apps_own_factory_makes_every_record_of_the_background(caplog, monkeypatch):
    numbers = iter(range(3))

    class Numbered(logging.LogRecord):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.number = next(numbers, None) if self.name == "taskflow.tested" else None

    monkeypatch.setattr(logging, "_logRecordFactory", Numbered)
    for _ in range(3):
        BackgroundLog("taskflow.tested").warning("One more.")
    flush_log()
    assert [each.number for each in caplog.records if each.name == "taskflow.tested"] == [0, 1, 2]


def test_text_cannot_forge_a_line_or_drive_the_terminal():
    assert line("a\nb\x1b[2J", as_json=False).endswith(r"a\nb\x1b[2J")


def test_no_part_of_a_password_reaches_a_message_a_field_or_a_traceback():
    url = "postgres://ana:aaa@bbb/ccc:ddd@db/app"
    failure = (OSError, OSError(url), None)
    record = logging.makeLogRecord({"msg": url, "levelname": "INFO", "fields": {"url": url}, "exc_info": failure})
    for as_json in (True, False):
        assert Formatter(as_json=as_json).format(record).count("postgres://ana:***@db/app") == 3


def test_extras_make_valid_json_and_show_no_password():
    extra = {"ratio": [float("nan")], "password": "hunter2", "sent": [{"api_key": "hunter2"}], "max_tokens": 5}
    record = logging.makeLogRecord({"msg": "", "levelname": "INFO", **extra})
    logged = json.loads(Formatter(as_json=True).format(record))
    assert (logged["ratio"], logged["max_tokens"]) == (["nan"], 5)
    for formatter in (Formatter(as_json=True), Formatter(as_json=False), RunFormatter()):
        assert "hunter2" not in formatter.format(record)


def test_lines_that_are_written_together_stay_whole_and_within_a_pipes_limit():
    writes = []
    logger = logging.Logger("busy")
    logger.addHandler(logs._Handler(SimpleNamespace(write=writes.append)))
    lines = [f"{number} {'é' * 100}" for number in range(100)]
    with logs.written_together():
        for line in lines:
            logger.info(line)
        assert writes == []
    assert "".join(writes).splitlines() == lines
    assert all(each.endswith("\n") and len(each.encode()) <= select.PIPE_BUF for each in writes)
    assert len(writes) < 10
