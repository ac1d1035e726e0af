import json
from datetime import date

import pytest

from taskflow import current_run, job, result_of
from tests.support.ledger import all_runs, run, work_off
from tests.support.order_flow import awaiting_approval, order_flow, step_ids
from tests.support.site import configure


def test_enqueue_wait_prints_only_the_result_or_exits_1_with_the_cause(taskflow):
    configure(QUEUE_CONNECTION="sync")

    @job("share", tries=1)
    def share(among: int) -> dict:
        return {"each": 6 // among, "on": date(2027, 1, 2)}

    assert json.loads(taskflow("enqueue", "share", 2, "--wait")) == {"each": 3, "on": "2027-01-02"}
    assert "Run 2 is failed, with no result. ZeroDivisionError" in taskflow("enqueue", "--wait", "share", 0, code=1)


def test_enqueue_wait_has_a_deadline_and_leaves_the_run_alone(taskflow):
    job("idle")(lambda wait=False: None)
    for bad in ("-1", "nan", "soon"):
        assert "--wait-timeout" in taskflow("enqueue", "idle", "--wait-timeout", bad, code=2)
    assert "after a lone --" in taskflow("enqueue", "idle", "--wait", code=2)
    assert all_runs() == []
    assert "Run 1 is still queued after 0.05 s" in taskflow("enqueue", "idle", "--wait-timeout", 0.05, code=1)
    assert run(1).state == "queued"


def test_runs_show_gives_steps_parts_signals_and_the_result(database, taskflow):
    run_id = awaiting_approval()
    text, shown = taskflow("runs:show", run_id), json.loads(taskflow("runs:show", run_id, "--json"))
    assert "2 done, 1 failed" in text
    assert "| waits until 20" in text
    assert [each["name"] for each in shown["steps"]] == ["load", "pack", "cool-off", "approved"]
    assert (shown["steps"][1]["parts"], "result" in shown) == ({"done": 2, "failed": 1}, False)
    failed = json.loads(taskflow("runs:list", "--step", shown["steps"][1]["id"], "--state", "failed", "--json"))
    assert [each["job"] for each in failed] == ["orders:pack"]

    taskflow("runs:signal", run_id, "approved", '"żółć\\u009b2J"')
    work_off()
    text, shown = taskflow("runs:show", run_id), json.loads(taskflow("runs:show", run_id, "--json"))
    assert '"approved": "żółć\\x9b2J"' in text
    assert (shown["result"], shown["signals"][0]["name"]) == ({"approved": "żółć\x9b2J"}, "approved")


@pytest.mark.parametrize(("typed", "value"), [([], True), (["-1"], -1), (['{"by": 3}'], {"by": 3})])
def test_signal_counts_once(taskflow, typed, value):
    run_id = awaiting_approval()
    for bad in ("yes", "NaN", "1e999", "[" * 100_000, '"\\ud800"'):
        assert "JSON" in taskflow("runs:signal", run_id, "approved", bad, code=2)
    assert "There is no run 99" in taskflow("runs:signal", 99, "approved", code=1)
    assert taskflow("runs:signal", run_id, "approved", *typed) == f"Sent 'approved' to run {run_id}.\n"
    assert "does not count" in taskflow("runs:signal", run_id, "approved", code=1)
    work_off()
    assert result_of(run_id) == {"approved": value}


def test_step_is_renamed_and_forgotten(database, taskflow):
    run_id = awaiting_approval()
    assert "has no step 'lode'" in taskflow("runs:rename-step", run_id, "lode", "fetch", code=1)
    assert "printable" in taskflow("runs:forget-step", run_id, "\udcff", code=2)
    taskflow("runs:rename-step", run_id, "load", "fetch")
    taskflow("runs:forget-step", run_id, "cool-off")
    assert list(step_ids(run_id)) == ["fetch", "pack", "approved"]


def test_job_by_hand_prints_only_its_output_or_what_it_waits_for(taskflow):
    job("answer")(lambda: {"it": 42})
    order_flow()
    assert (taskflow("answer"), result_of(1)) == ("", {"it": 42})
    assert "is suspended. Waits for the parts of 'pack'.\nA worker carries it on." in taskflow("orders:fulfil")


def test_secret_in_the_name_of_a_step_or_a_signal_is_masked(taskflow):
    @job("flow")
    def flow(token: str):
        current_run().step(f"use {token}", int)
        current_run().wait_for(f"back {token}")

    run_id = flow.dispatch("Hunter22")
    taskflow("runs:signal", run_id, "back Hunter22")
    work_off()
    shown = taskflow("runs:show", run_id)
    assert ("use ***" in shown, "hunter22" in shown.lower()) == (True, False)
