import json
import logging

from shared.logs import Formatter, log_context


def line(message, *, as_json):
    return Formatter(as_json=as_json).format(logging.makeLogRecord({"msg": message, "levelname": "INFO"}))


def test_json_line_carries_the_ids_and_no_password():
    with log_context(request_id="r1", run_id=7):
        logged = json.loads(line("cannot reach redis://:hunter2@cache/0", as_json=True))
    assert (logged["request_id"], logged["run_id"]) == ("r1", 7)
    assert logged["message"] == "cannot reach redis://:***@cache/0"


def test_text_cannot_forge_a_line_or_drive_the_terminal():
    assert line("a\nb\x1b[2J", as_json=False).endswith(r"a\nb\x1b[2J")
