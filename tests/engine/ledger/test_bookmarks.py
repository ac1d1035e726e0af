"""While an old snapshot is open, scans start from remembered places. Nothing may be lost before those."""

from contextlib import contextmanager
from datetime import UTC, datetime, timedelta

import pytest
from sqlalchemy import insert, select, text
from sqlalchemy.exc import DataError

from taskflow import current_run, job
from taskflow.admission.gates import Gates, jobs_at_gates
from taskflow.database import reading, transaction
from taskflow.database.schema import db_now
from taskflow.database.snapshots import first_unread, watermark
from taskflow.ledger import bookmarks as bookmarking
from taskflow.ledger import watermarks as watermarking
from taskflow.ledger.bookmarks import Recheck, bookmarks, move_bookmarks
from taskflow.ledger.claiming import release
from taskflow.ledger.claims import Ending
from taskflow.ledger.leases import WORKER, Occupancy, live_processes
from taskflow.ledger.tables import stopping
from taskflow.ledger.waking import wake_after, wake_undos
from taskflow.ledger.watermarks import raise_watermarks, watermarks
from taskflow.monitoring.findings import other_findings
from taskflow.worker.rescue import anything_to_rescue
from tests.support.bloat import copy_in, explained, other_session
from tests.support.jobs import quick
from tests.support.ledger import admit, change, claim, end, expire_leases, run
from tests.support.waiting import wait_for

LONG_AGO = datetime(2020, 1, 1, tzinfo=UTC)


def work_off(worker):
    worker.execute(*(taken := worker.take()).values())
    worker.store()
    return list(taken)


@pytest.fixture
def worker(postgres, bookmarks_only, parts):
    """It has moved its bookmarks past a run."""
    made, run_id = parts(), quick.dispatch()
    assert work_off(made) == [run_id]
    assert work_off(made) == []
    return made


def test_run_that_commits_after_later_ones_have_ended_is_found(worker):
    first = quick.dispatch()
    with other_session() as slow:
        late = copy_in(slow, first)
        later = quick.dispatch()
        assert (work_off(worker), work_off(worker)) == ([first, later], [])
    assert work_off(worker) == [late]


def test_run_that_is_handed_back_is_found_in_its_old_place(worker):
    held = claim(quick.dispatch())
    work_off(worker)
    newer = quick.dispatch()
    worker.sweep()
    end(held, Ending.HANDED_BACK, "Its worker shut down.")
    assert work_off(worker) == [held.run_id, newer]


@pytest.mark.parametrize("columns", [{"queue": "new"}, {"priority": 5}, {"run_at": LONG_AGO}])
def test_delayed_run_is_found_wherever_it_is_moved(worker, columns):
    run_id = quick.using(delay=3600).dispatch()
    assert work_off(worker) == []
    change(run_id, **{"run_at": db_now(-60)} | columns)
    assert work_off(worker) == [run_id]


@pytest.mark.parametrize("look_ahead", [0.05, 5])
def test_delayed_run_is_found_as_it_falls_due(worker, monkeypatch, look_ahead):
    monkeypatch.setattr(bookmarking, "LOOK_AHEAD", timedelta(seconds=look_ahead))
    sooner, run_id = quick.dispatch(), quick.using(delay=0.3).dispatch()
    move_bookmarks()
    end(claim(sooner))
    assert wait_for(lambda: work_off(worker)) == [run_id]


def test_debounced_run_is_found_once_a_newer_dispatch_has_brought_it_forward(worker):
    run_id = quick.using(debounce="key", delay=3600).dispatch()
    assert work_off(worker) == []
    assert quick.using(debounce="key", delay=0.001).dispatch() == run_id
    assert wait_for(lambda: work_off(worker)) == [run_id]


def test_more_changes_than_it_reads_send_it_back_to_the_heads(worker, monkeypatch):
    monkeypatch.setattr(bookmarking, "MAX_CHANGES", 2)
    monkeypatch.setattr(bookmarking, "_CHANGES", bookmarking._changes())
    ids = [quick.using(queue=f"queue-{each}").dispatch() for each in range(3)]
    worker.sweep()
    assert {lane.queue for lane in bookmarks().lanes} == {run(each).queue for each in ids}


def test_workflow_is_woken_by_its_time_and_by_parts_that_ended_elsewhere(postgres, bookmarks_only, parts):
    @job("waits")
    def waits():
        current_run().sleep("nap", 3600)
        current_run().gather("parts", [quick.using(queue="elsewhere").part()])

    worker, run_id = parts(queues=["default"]), waits.dispatch()
    assert (work_off(worker), work_off(worker)) == ([run_id], [])
    with transaction() as db:
        db.execute(text("UPDATE taskflow_steps SET until = now()"))
    change(run_id, run_at=LONG_AGO)
    assert (work_off(worker), work_off(worker)) == ([run_id], [])
    end(claim(run_id + 1))
    assert (work_off(worker), run(run_id).state) == ([run_id], "done")


def test_expiry_is_found_before_the_last_one(worker):
    quick.using(delay=60, expires=3600).dispatch()
    assert not move_bookmarks().has_come(bookmarks().expires_at)
    change(quick.using(queue="unserved", expires=3600).dispatch(), expires_at=LONG_AGO)
    assert move_bookmarks().expires_at == LONG_AGO


def test_lapsed_lease_is_noticed_while_the_scan_for_runs_without_one_rests(worker):
    recheck = Recheck()
    assert not anything_to_rescue(recheck)
    assert not recheck.is_due()
    assert [each.key for each in other_findings() if each.key == "lost"] == []
    quick.dispatch()
    worker.take()
    expire_leases()
    assert anything_to_rescue(recheck)
    assert "lost" in [each.key for each in other_findings()]


def test_limit_counts_a_run_whose_transaction_is_older_than_the_watermark(postgres):
    single = job("single", concurrency=1)(lambda: None)
    first = single.dispatch()
    with other_session() as slow:
        slow.execute("SELECT pg_current_xact_id()")
        second = single.dispatch()
        with reading() as db:
            raise_watermarks(db, [single.name])
        moved = "awaits_limit = false, written_in = DEFAULT"
        slow.execute(f"UPDATE taskflow_runs SET {moved} WHERE id = {first}")
    assert admit(single) == []
    end(claim(first))
    assert admit(single) == [second]


@pytest.mark.parametrize("policy", [{}, {"concurrency": 1}])
def test_run_that_was_queued_by_hand_is_found_by_the_next_scan_from_the_heads(worker, parts, monkeypatch, policy):
    by_hand = job("by-hand", **policy)(lambda: None)
    worker, [first, *_] = parts(), [by_hand.dispatch() for _ in range(2)]
    while work_off(worker):
        by_hand.using(delay=3600).dispatch()
    with other_session() as operator:
        operator.execute("UPDATE taskflow_runs SET run_at = '2020-01-01' WHERE state = 'done'")
        again = "state = 'queued', finished_at = NULL, awaits_limit = gate IS NOT NULL"
        operator.execute(f"UPDATE taskflow_runs SET {again}, written_in = 1 WHERE id = {first}")
    assert work_off(worker) == []
    monkeypatch.setattr(bookmarking.Bookmarks, "may_scan_again", lambda *_: True)
    assert work_off(worker) == [first]


def test_fresh_start_that_fails_keeps_the_watermarks_and_is_not_repeated(worker, parts, monkeypatch):
    single = job("single", concurrency=1)(lambda: None)
    worker, first = parts(), single.dispatch()
    assert work_off(worker) == [first]
    known, [second, _] = watermarks([single.name]), [single.dispatch() for _ in range(2)]
    assert None not in known.values()
    with monkeypatch.context() as patch:
        patch.setattr(Recheck, "is_due", lambda _: True)
        patch.setattr(watermarking, "_NEWEST", text("SELECT 1 / 0"))
        with pytest.raises(DataError):
            worker.sweep()
        for _ in watermarking.KINDS[1:]:
            with pytest.raises(DataError), reading() as db:
                raise_watermarks(db, [single.name])
        with reading() as db:
            raise_watermarks(db, [single.name])
    assert watermarks([single.name]) == known
    assert work_off(worker) == [second]


def test_watermark_of_another_server_hides_nothing(postgres):
    server = move_bookmarks().snapshot.server
    with reading() as db:
        found = [db.scalar(select(first_unread(text(f"'{watermark(each, 9**9, ())}'")))) for each in (server, 1)]
    assert found == [9**9, 0]


def test_bookmarks_of_another_server_are_dropped(worker, monkeypatch):
    run_id = quick.using(delay=3600).dispatch()
    worker.sweep()
    change(run_id, run_at=LONG_AGO, written_in=1)
    assert work_off(worker) == []
    restored = bookmarking.replace(bookmarks(), snapshot=bookmarks().snapshot._replace(server=1))
    bookmarking._latest()[0] = restored
    assert work_off(worker) == [run_id]


@contextmanager
def ended_under_a_snapshot(first, copies, *sparse):
    """A few rows fill many pages of the `sparse` tables or indexes."""
    with other_session() as holder, other_session() as other:
        for each in sparse:
            other.execute(f"ALTER {each} SET (fillfactor = 10)")
        other.commit()
        holder.execute("SELECT pg_current_xact_id()")
        copy_in(other, first, copies)
        other.execute("UPDATE taskflow_runs SET awaits_limit = false, state = 'running', worker = 'gone'")
        other.execute("UPDATE taskflow_runs SET state = 'done', finished_at = now()")
        other.commit()
        other.close()
        wait_for(lambda: move_bookmarks().dead_rows_are_many)
        yield


@pytest.mark.parametrize("policy", [{}, {"concurrency": 2}, {"order_key": "key"}, {"fair_key": "key"}])
def test_old_snapshot_does_not_make_a_claim_read_the_rows_of_ended_runs(postgres, parts, policy):
    churned = job("churned", **policy)(lambda key: None)
    worker, first = parts(), churned.dispatch(1)
    with ended_under_a_snapshot(first, 3000, "TABLE taskflow_runs"):
        for _ in range(2):  # the second of which moves the watermarks past the first
            run_id = churned.dispatch(1)
            assert work_off(worker) == [run_id]
        run_id = churned.dispatch(1)
        with explained() as buffers:
            assert list(worker.take()) == [run_id]
    assert 0 < max(buffers) < 200


def test_long_run_of_one_key_does_not_make_a_claim_read_the_ended_runs_of_others(postgres, parts):
    keyed = job("keyed", concurrency=1, concurrency_key="key")(lambda key: None)
    worker, long = parts(), keyed.dispatch("long")
    assert list(worker.take()) == [long]
    first = keyed.dispatch("busy")
    with other_session() as holder, other_session() as other:
        other.execute("ALTER TABLE taskflow_runs SET (fillfactor = 10)")
        other.commit()
        holder.execute("SELECT pg_current_xact_id()")
        copy_in(other, first, 3000)
        for state in ("'running', worker = 'gone', awaits_limit = false", "'done', finished_at = now()"):
            other.execute(f"UPDATE taskflow_runs SET written_in = DEFAULT, state = {state} WHERE id > {long}")
        other.commit()
        other.close()
        wait_for(lambda: move_bookmarks().dead_rows_are_many)
        for _ in range(2):
            run_id = keyed.dispatch("quiet")
            assert work_off(worker) == [run_id]
        run_id = keyed.dispatch("quiet")
        with explained() as buffers:
            assert list(worker.take()) == [run_id]
    assert 0 < max(buffers) < 200


@pytest.mark.parametrize("policy", [{"concurrency": 1}, {"rate": "100/s"}, {"batch": 2, "batch_wait": 0.001}])
def test_old_snapshot_does_not_make_a_round_of_admission_cross_its_lines_index(postgres, parts, policy):
    churned = job("churned", **policy)(lambda items: None)
    worker, first = parts(), churned.dispatch(1)
    indexes = (f"INDEX taskflow_runs_{each}" for each in ("lines", "by_gate", "gated_by_job"))
    with ended_under_a_snapshot(first, 4000, *indexes):
        churned.using(priority=5, delay=3600).dispatch(0)
        for _ in range(2):
            run_ids, gates = [churned.dispatch(1), churned.dispatch(2)], Gates([churned])
            move_bookmarks()
            with transaction() as db:
                gates.look(db)
                with explained() as buffers:
                    assert jobs_at_gates(db) == [churned.name]
                    assert gates.admissible(db)[0].id == run_ids[0]
            while work_off(worker):
                pass
    assert 0 < max(buffers) < 200


def test_higher_priority_passes_in_its_line_before_a_sweep_has_found_it(worker, parts):
    single = job("single", concurrency=1)(lambda: None)
    worker, [first, _] = parts(), [single.dispatch() for _ in range(2)]
    running = worker.take()
    assert list(running) == [first]
    urgent = single.using(priority=5).dispatch()
    end(running[first].args[0].claim)
    assert admit(single) == [urgent]


@pytest.fixture
def bloated(worker):
    """With the old versions of many runs that had an expiry, and then waited for a time that has yet to come."""
    first = quick.using(delay=60, expires=3600).dispatch()
    with other_session() as holder, other_session() as other:
        other.execute("ALTER TABLE taskflow_runs SET (fillfactor = 10)")
        other.commit()
        holder.execute("SELECT pg_current_xact_id()")
        copy_in(other, first, 2000)
        other.execute(f"UPDATE taskflow_runs SET state = 'suspended', reason = '' WHERE id >= {first}")
        other.execute("UPDATE taskflow_runs SET state = 'done', finished_at = now()")
        other.commit()
        move_bookmarks()
        yield worker


def test_time_that_has_yet_to_come_is_not_looked_for_again(bloated):
    expiring, sleeping = quick.using(expires=30).dispatch(), quick.dispatch()
    change(sleeping, state="suspended", reason="It sleeps.", run_at=db_now(30))
    move_bookmarks()
    for each in (expiring, sleeping):
        change(each, state="done", finished_at=db_now())
    with explained() as buffers:
        move_bookmarks()
    assert 0 < max(buffers) < 100


def test_end_of_a_part_reads_no_other_suspended_run(bloated):
    with bloated.pipeline.admitting.pool.in_use(), explained() as buffers:
        assert (wake_after([1]), wake_undos([1])) == ([], [])
    assert 0 < max(buffers) < 100


def test_watcher_reads_no_history_to_count_the_busy_threads(bloated):
    with transaction() as db:
        db.execute(insert(stopping).values(run_id=1, token=1, worker=bloated.lease.id, since=db_now()))
    with reading() as db:
        [worker] = live_processes(db, WORKER)
    with explained() as buffers, reading() as db:
        occupancy = Occupancy(db, [worker])
    worker.details["threads"] = 1
    assert not occupancy.has_a_free_thread(worker)
    assert 0 < max(buffers) < 100


def put_back_and_claim_before_the_next_sweep(worker, put_back):
    held, later = claim(quick.dispatch()), quick.dispatch()
    worker.sweep()
    put_back(held)
    worker.round()
    assert list(worker.handed_over()) == [held.run_id, later]


def test_run_that_is_handed_back_keeps_its_place_at_once_while_old_versions_are_few(database, parts):
    put_back_and_claim_before_the_next_sweep(parts(), lambda it: end(it, Ending.HANDED_BACK, "Its worker shut down."))


def test_run_that_its_own_worker_releases_keeps_its_place_at_once(worker):
    def release_prefetched(held):
        change(held.run_id, prefetched=True, attempt=0)
        with transaction() as db:
            assert release(db, [held])

    put_back_and_claim_before_the_next_sweep(worker, release_prefetched)
