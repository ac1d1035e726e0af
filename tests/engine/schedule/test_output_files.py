"""`send_output_to` and `append_output_to`."""

import errno
import io
import os
import stat
import sys
import tempfile
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from sqlalchemy import insert

from shared.migrations import migrate
from shared.storage import StorageError, storage
from taskflow import current_run, job
from taskflow.database import transaction
from taskflow.jobs.attempt import current_attempt
from taskflow.ledger.claims import Ending, Outcome, Report
from taskflow.operations.control import cancel
from taskflow.schedule import operations, schedule
from taskflow.schedule.tables import output_receipts
from taskflow.worker.inline import run_in_caller
from tests.support.ledger import all_runs, claim, end, output, run, work_off
from tests.support.release import on_first_release
from tests.support.site import configure

pytestmark = pytest.mark.usefixtures("no_entries")
NUMBERS = "".join(f"{n}\n" for n in range(1, 100_001)).encode()
BINARY = b"\xff\x00\r\n\xc3"


def triggered():
    run_id = operations.trigger("it")
    work_off()
    return run(run_id)


def prints():
    print(NUMBERS.decode(), end="")
    sys.stderr.buffer.write(BINARY)


def completes_first():
    with current_run().completing():
        pass
    prints()


KINDS = {
    "exec": lambda: schedule.exec(r"seq 1 100000; printf '\377\000\r\n\303' >&2"),
    "call": lambda: schedule.call(prints),
    "job": lambda: schedule.job(job("work")(prints)),
    "completing": lambda: schedule.job(job("work")(completes_first)),
}


@pytest.mark.processes
@pytest.mark.parametrize("kind", KINDS)
def test_files_hold_the_whole_output_byte_for_byte(either_storage, tmp_path, kind):
    KINDS[kind]().name("it").daily().send_output_to("last").append_output_to("all").send_output_to(tmp_path / "here")
    triggered()
    assert "characters cut" in output(triggered().id)
    assert storage().read("last") == Path("here").read_bytes() == NUMBERS + BINARY
    assert storage().read("all") == (NUMBERS + BINARY) * 2
    assert {each.state for each in all_runs()} == {"done"}


@pytest.mark.processes
def test_memory_does_not_grow_with_the_output():
    schedule.exec("head -c 40000000 /dev/zero").name("it").daily().send_output_to("last").append_output_to("all")
    tracemalloc.start()
    try:
        triggered()
        assert tracemalloc.get_traced_memory()[1] < 10_000_000
    finally:
        tracemalloc.stop()
    assert (storage().size("last"), storage().size("all")) == (40_000_000, 40_000_000)


@pytest.mark.processes
@pytest.mark.parametrize("how", ["send_output_to", "append_output_to"])
@pytest.mark.parametrize("link", [os.symlink, os.link])
@pytest.mark.parametrize("mode", [0o600, 0o644])
def test_mode_and_link_are_kept(tmp_path, how, link, mode):
    real = tmp_path / "real"
    real.touch()
    real.chmod(mode)
    link(real, "link")
    getattr(schedule.exec("echo hi").name("it").daily(), how)(tmp_path / "link")
    triggered()
    assert (real.read_text(), stat.S_IMODE(real.stat().st_mode), real.samefile("link")) == ("hi\n", mode, True)


@pytest.mark.processes
def test_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo("pipe")
    schedule.exec("echo hi").name("it").daily().send_output_to(tmp_path / "pipe")
    assert triggered().state == "failed", "it has no reader"
    reader = os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)
    assert (triggered().state, os.read(reader, 9)) == ("done", b"hi\n")
    os.close(reader)


@pytest.mark.processes
def test_file_that_cannot_be_written_fails_the_run_and_repeats_nothing(tmp_path):
    Path("file").touch()
    schedule.exec("echo hi").name("it").daily().tries(3).send_output_to(tmp_path / "file/out").send_output_to("other")
    ended = triggered()
    assert (ended.state, ended.attempt, storage().read("other")) == ("failed", 1, b"hi\n")
    assert "file/out failed. The storage cannot be written: a file stands where" in ended.reason


@pytest.mark.processes
def test_full_temporary_folder_fails_the_run_and_keeps_the_old_file(monkeypatch):
    class Full(io.BytesIO):
        def write(self, _data):
            raise OSError(errno.ENOSPC, "No space left on device")

    storage().write("out", [b"old"])
    monkeypatch.setattr(tempfile, "TemporaryFile", Full)
    schedule.exec("echo hi").name("it").daily().send_output_to("out")
    assert ("No space left" in triggered().reason, storage().read("out")) == (True, b"old")


def test_run_that_completed_before_its_file_failed_is_followed_by_a_failure(database, tmp_path):
    KINDS["completing"]().name("it").daily().send_output_to(tmp_path)
    [hook] = all_runs(hook_of=triggered().id)
    assert (hook.state, "is a directory" in hook.reason) == ("failed", True)


def test_hooks_wait_for_the_files_of_a_run_that_has_completed():
    seen = []

    @job("work")
    def work():
        with current_run().completing():
            pass
        run_in_caller(all_runs(hook_of=current_run().id)[0].id)
        print("late")

    schedule.job(work).name("it").daily().send_output_to("out").after(lambda: seen.append(storage().read("out")))
    triggered()
    assert seen == [b"late\n"]


def test_worker_that_died_after_completing_is_followed_by_a_failure(database):
    KINDS["completing"]().name("it").daily().send_output_to("out")
    claimed = claim(operations.trigger("it"))
    with transaction() as db:
        db.execute(insert(output_receipts).values(run_id=claimed.run_id, attempt=1))
    end(claimed, report=Report("so far"))
    work_off()
    assert "did not write its output files" in all_runs(hook_of=claimed.run_id)[0].reason


def test_receipt_of_a_claim_that_never_started_is_taken_over(database):
    schedule.call(prints).name("it").daily().send_output_to("out")
    run_id = operations.trigger("it")
    with transaction() as db:
        db.execute(insert(output_receipts).values(run_id=run_id, attempt=1))
    work_off()
    assert (run(run_id).state, run(run_id).attempt) == ("done", 1)


def test_timed_out_run_writes_what_it_printed():
    def hangs():
        prints()
        current_attempt().end(Outcome(Ending.FAILED, "The attempt timed out."))

    schedule.call(hangs).name("it").daily().append_output_to("out")
    assert (triggered().state, storage().read("out")) == ("failed", NUMBERS + BINARY)


def test_cancelled_or_skipped_run_leaves_the_file_alone(clockwork):
    def is_cancelled():
        with transaction() as db:
            cancel(db, current_run().id)
        current_attempt().end(Outcome(Ending.CANCELLED, "The attempt was ended elsewhere."))

    storage().write("out", [b"old"])
    schedule.call(is_cancelled).name("it").hourly().when(False).send_output_to("out")
    clockwork.tick("00:30", "01:00")
    triggered()
    assert ([each.state for each in all_runs()], storage().read("out")) == (["skipped", "cancelled"], b"old")


def test_appends_neither_interleave_nor_get_lost(database, either_storage):
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(lambda letter: storage().append("all", [letter] * 500), [b"a", b"b", b"c"]))
    whole = storage().read("all")
    assert sorted(whole[start : start + 500] for start in (0, 500, 1000)) == [b"a" * 500, b"b" * 500, b"c" * 500]


@pytest.mark.parametrize("how", ["append", "replace"])
def test_write_that_fails_halfway_leaves_the_old_content(how):
    def chunks():
        yield b"new"
        raise OSError(errno.ENOSPC, "No space")

    storage().write("logs/out", [b"old"])
    with pytest.raises(StorageError):
        getattr(storage(), how)("logs/out", chunks())
    assert (storage().read("logs/out"), list(storage().names("logs"))) == (b"old", ["logs/out"])


@pytest.mark.processes
def test_another_installations_output_file_is_not_overwritten(either_storage):
    schedule.exec('printf "$WORD"').name("it").daily().send_output_to("logs/out")
    configure(WORD="first")
    triggered()
    configure(WORD="second", DATABASE_URL="sqlite:///other.db")
    migrate()
    assert "Another installation writes that file" in triggered().reason
    assert [storage().read(each) for each in sorted(storage().names("logs"))] == [b"first", b"second"]


@pytest.mark.processes
def test_first_releases_queued_run_and_queued_hook_each_write_once(empty_database):
    on_first_release("""
        from shared.queue.inline import run_in_caller
        from shared.schedule import operations, schedule
        schedule.exec("echo hi").name("it").daily().append_output_to("all")
        run_in_caller(operations.trigger("it"))
        operations.trigger("it")
    """)
    migrate()
    schedule.exec("echo hi").name("it").daily().append_output_to("all")
    work_off()
    assert (storage().read("all"), {each.state for each in all_runs()}) == (b"hi\nhi\n", {"done"})
