"""Conditions, functions, shell commands and hooks."""

from pathlib import Path

import pytest

from shared.mail.sending import outbox
from shared.storage import storage
from taskflow import clock, current_run, job
from taskflow.schedule import operations, schedule
from tests.support.ledger import all_runs, output, run, work_off
from tests.support.mail_server import text_of
from tests.support.waiting import is_gone, wait_for

pytestmark = pytest.mark.usefixtures("no_entries")


def triggered(name="it"):
    run_id = operations.trigger(name)
    work_off()
    return run(run_id)


def test_job_function_and_callable_object_run_and_can_read_their_slot(clockwork):
    seen = []

    class Counter:
        def __call__(self):
            seen.append("object")

    with schedule.group().hourly():
        schedule.job(job("work")(lambda word: seen.append(word)), word="job").on_queue("slow")
        schedule.call(lambda word: seen.append((word, current_run().slot.hour)), word="function")
        schedule.call(Counter())
    clockwork.tick("00:30", "01:00:03")
    work_off()
    assert sorted(seen, key=str) == [("function", 1), "job", "object"]
    assert {each.schedule: (each.queue, each.tries) for each in all_runs()} == {
        "work": ("slow", 3),
        "<lambda>": ("default", 1),
        "Counter": ("default", 1),
    }


def test_series_of_unmet_conditions_is_one_row(database, clockwork):
    holiday = [True]

    def is_holiday():
        return holiday[0]

    schedule.call(print).name("it").every_minute().when(True).skip(is_holiday)
    for minute in range(7):
        holiday[0] = minute != 5
        clockwork.tick(f"00:0{minute}")
        work_off()
    assert [(each.state, each.slot.minute, each.slots, each.reason) for each in all_runs()] == [
        ("skipped", 1, 4, "The condition skip(is_holiday) was true."),
        ("done", 5, None, None),
        ("skipped", 6, None, "The condition skip(is_holiday) was true."),
    ]
    assert triggered().state == "done"


def test_condition_that_raises_fails_the_run_without_calling_the_job(clockwork):
    schedule.call(pytest.fail).hourly().when(lambda: 1 / 0).tries(3)
    clockwork.tick("00:30", "01:00")
    work_off()
    assert [(each.attempt, each.reason) for each in all_runs()] == [
        (1, "Permanent: The condition <lambda> raised ZeroDivisionError: division by zero")
    ]


@pytest.mark.processes
@pytest.mark.parametrize("code", [0, 3])
def test_hooks_follow_the_outcome(either_storage, tmp_path, code):
    calls = []
    follower = job("follower")(lambda word: calls.append(word))
    (
        schedule.exec(f"echo out; echo é >&2; exit {code}")
        .name("it")
        .daily()
        .before(lambda: calls.append("before"))
        .after(lambda: calls.append("after"))
        .on_success(lambda text: calls.append(f"success {text}"))
        .on_failure(lambda text: calls.append(f"failure {text}"))
        .then(follower, word="then")
        .send_output_to("logs/last.txt")
        .append_output_to("logs/all.txt")
        .append_output_to(tmp_path / "here.txt")
        .email_output_to("all@example.com")
        .email_output_on_failure(["bad@example.com"])
    )
    triggered()
    ended = triggered()

    assert (ended.state, ended.attempt) == ("failed" if code else "done", 1)
    assert ended.reason == ("CommandFailed: The command exited with code 3." if code else None)
    assert (
        calls
        == (["before", "after", "failure out\né\n"] if code else ["before", "after", "success out\né\n", "then"]) * 2
    )
    assert storage().read("logs/last.txt").decode() == "out\né\n"
    assert storage().read("logs/all.txt").decode() == Path("here.txt").read_text() == "out\né\n" * 2
    assert [mail["To"] for mail in outbox] == (
        ["all@example.com", "bad@example.com"] if code else ["all@example.com"]
    ) * 2
    assert "out\né" in text_of(outbox[0])


def test_hooks_error_is_recorded_and_repeats_nothing():
    calls = []
    entry = schedule.call(lambda: calls.append("job")).name("it").daily().tries(3)
    entry.before(lambda: 1 / 0).after(lambda: [][0]).after(lambda: calls.append("next hook"))
    ended = triggered()
    hook = all_runs(hook_of=ended.id)[0]

    assert (ended.state, calls) == ("done", ["job", "next hook"])
    assert "ZeroDivisionError" in output(ended.id)
    assert (hook.state, hook.attempt, "IndexError" in hook.reason) == ("failed", 1, True)


@pytest.mark.processes
def test_timeout_ends_the_commands_children_even_if_they_ignore_sigterm():
    schedule.exec("(trap '' TERM; exec sleep 600) & echo $! > child; wait").name("it").daily().timeout(2)
    assert triggered().reason == "The attempt timed out after 2 s."
    wait_for(lambda: is_gone(int(Path("child").read_text())))


def test_worker_without_the_entrys_code_leaves_the_run_for_one_that_has_it():
    schedule.command("exports:prune").name("it").daily().before(print)
    run_id = operations.trigger("it")
    schedule.remove("it")
    work_off()
    assert (run(run_id).state, run(run_id).failures, output(run_id)) == ("queued", 0, "")


def test_retry_does_not_ask_the_conditions_again(clockwork):
    calls = []

    def half_done():
        calls.append("job")
        raise ConnectionError

    schedule.call(half_done).hourly().tries(2).when(lambda: not calls).before(lambda: calls.append("before"))
    clockwork.tick("00:30", "01:00")
    work_off()
    assert (calls, all_runs()[0].state) == (["before", "job", "job"], "failed")


@pytest.mark.processes
def test_optional_parameter_of_a_hook_is_not_given_the_output():
    seen = []
    entry = schedule.exec("echo hi").name("it").daily()
    entry.after(lambda dry_run=False: seen.append(dry_run)).on_success(lambda dry_run=False: seen.append(dry_run))
    entry.on_success(lambda output="": seen.append(output)).on_success(seen.append)
    triggered()
    assert seen == [False, False, "hi\n", "hi\n"]


@pytest.mark.processes
def test_shell_command_is_told_its_slot_and_run(clockwork, monkeypatch):
    monkeypatch.setenv("TASKFLOW_SLOT", "inherited")
    schedule.exec('echo "$TASKFLOW_RUN_ID,$TASKFLOW_SLOT"').name("it").daily()
    ids = [*operations.backfill("it", clock.parse_instant("2027-01-03"), clock.now()), operations.trigger("it")]
    work_off()
    assert [output(each) for each in ids] == ["1,2027-01-03T00:00:00Z\n", "2,2027-01-04T00:00:00Z\n", "3,\n"]
