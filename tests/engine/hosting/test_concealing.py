"""Tags and keys hold no secret, and still match after the installation's key has changed."""

import hashlib
import hmac
import json

import pytest
from pydantic import SecretStr
from sqlalchemy import insert, select, text, update

from shared.settings import settings
from taskflow import clock, job
from taskflow.admission.admitter import Admitter
from taskflow.admission.starting import note_starts
from taskflow.base.errors import Refused
from taskflow.database import reading, transaction
from taskflow.database.schema import db_now
from taskflow.hosting.keys import generate_key, seal, subkey
from taskflow.ledger.claims import Ending
from taskflow.ledger.limit_tables import starts
from taskflow.ledger.tables import runs, tags
from taskflow.ledger.workflow_tables import signals, steps
from taskflow.monitoring import stored_data
from taskflow.operations import control
from tests.support.ledger import all_runs, change, claim, end, one_attempt, run
from tests.support.site import configure

SECRET = "hunter\\2"


def rotate():
    configure(APP_KEY=generate_key(), APP_PREVIOUS_KEYS=settings().app_key)


def stored():
    with reading() as db:
        keys = db.execute(select(runs.c.unique_key, runs.c.debounce_key, runs.c.gate, runs.c.rate_key)).all()
        return str([keys, db.scalars(select(tags.c.tag)).all()])


def bare_hash(key):
    """A limit's key as version 0.2.0 stored it."""
    if isinstance(key, SecretStr):
        key = "secret " + hmac.digest(subkey("secret keys"), repr(key.get_secret_value()).encode(), "sha256").hex()[:32]
    return hashlib.sha256(key.encode()).hexdigest()[:32]


def admitted():
    """By a worker that has just started."""
    messages = []
    gates = Admitter({})
    for _ in range(3):
        for state in gates._groups.values():
            state.look_at = state.admit_at = 0
        gates.look()
        gates.admit(messages.extend)
    return sorted(each.run_id for each in messages)


def started(run_id):
    claimed = claim(run_id)
    with transaction() as db:
        note_starts(db, [claimed])
    return claimed


@pytest.mark.parametrize("option", ["unique", "debounce"])
@pytest.mark.parametrize(
    ("key", "password"),
    [
        (SECRET, SECRET),
        (("ana", SECRET), SECRET),
        (f"login:{SECRET.upper()}", SecretStr(SECRET)),
        (hashlib.sha256(SECRET.encode()).hexdigest(), SECRET),
        ({"api_key": SECRET}, None),
        ("https://ana:hunter2@example.com", None),
        (123, 123),
    ],
)
def test_key_that_holds_a_secret_is_stored_as_a_digest(option, key, password):
    def work(password: SecretStr | str | int | None): ...

    once = job("work")(work).using(**{option: key})
    assert once.dispatch(password) == once.dispatch(password)
    with reading() as db:
        assert db.scalar(select(runs.c[f"{option}_key"])).startswith("secret ")


def test_key_is_one_key_whether_or_not_it_happens_to_hold_a_secret():
    once = job("work")(lambda pin: None).using(unique="user:4815")
    assert once.dispatch(4815) == once.dispatch(1623)


def test_tags_and_keys_hold_no_secret_and_are_found_by_it(database):
    work = job("work", tags=["user", "password"])(lambda user, password: None)
    run_id = work.using(unique=SECRET, tags=[f"{SECRET}:x", "token:hunter3", "nightly"]).dispatch("ana", SECRET)
    assert "hunter" not in stored()
    assert sorted(tag.partition("secret ")[0] for tag in run(run_id).tags) == [
        *("", "nightly", "password:", "token:", "user:ana")
    ]
    rotate()
    for only in ({"tag": f"password:{SECRET}"}, {"tag": f"{SECRET}:x"}, {"unique_key": SECRET}):
        assert [each.id for each in all_runs(**only)] == [run_id]
    assert all_runs(tag="password:other") == []


def test_plain_text_for_a_parameter_of_a_secret_type_is_a_secret():
    def work(phrase: SecretStr): ...

    job("work", tags=["phrase"])(work).using(unique=SECRET).dispatch(SECRET)
    assert "hunter" not in stored()


def test_what_a_job_dispatches_is_not_labelled_with_its_secret():
    child = job("child", tags=["word"])(lambda word: None)
    one_attempt(job("parent")(lambda token: child.using(unique=token).dispatch(token)).dispatch(SECRET))
    assert (len(all_runs()), "hunter" in stored()) == (2, False)


def test_tag_and_key_that_were_stored_in_clear_are_shown_masked():
    change(run_id := job("work")(lambda password: None).dispatch(SECRET), unique_key=f"ana {SECRET}")
    with transaction() as db:
        db.execute(insert(tags).values(run_id=run_id, tag=f"password:{SECRET}"))
    assert (run(run_id).unique_key, run(run_id).tags) == ("ana ***", ("password:***",))


def test_limits_keys_cannot_be_guessed_without_the_installations_key():
    work = job("work", concurrency=1, concurrency_key="word", rate="1/s", rate_key=lambda word: word)(lambda word: None)
    first = work.limit_keys({"word": SECRET})
    configure(APP_KEY=generate_key())
    assert {*first.values(), bare_hash(SECRET)} & {*work.limit_keys({"word": SECRET}).values()} <= {None}


@pytest.mark.parametrize("key", [SECRET, SecretStr(SECRET), ["ana", SecretStr(SECRET)]])
def test_unique_key_outlives_a_rotation(database, key):
    work = job("work")(lambda password: None)
    end(claim(failed := work.using(unique=key).dispatch(SECRET)), Ending.PERMANENT, "Broken")
    first = work.using(unique=key).dispatch(SECRET)
    rotate()
    assert work.using(unique=key).dispatch(SECRET) == first
    end(claim(first))
    assert work.using(unique=key).dispatch(SECRET) > first
    with pytest.raises(Refused, match="holds the unique key"), transaction() as db:
        control.retry(db, failed)


def test_debounce_key_outlives_a_rotation():
    work = job("work")(lambda password: None)
    running = claim(work.using(debounce=SECRET).dispatch(SECRET))
    waiting = work.using(debounce=SECRET).dispatch(SECRET)
    rotate()
    assert work.using(debounce=SECRET).dispatch(SECRET) == waiting
    assert claim(waiting) is None
    end(running)
    assert claim(waiting)


def test_debounced_run_from_before_a_rotation_is_not_retried_over_a_later_one(database):
    work = job("work")(lambda password: None)
    ids = [work.using(debounce=each).dispatch(each) for each in (SECRET, "another")]
    for each in ids:
        end(claim(each), Ending.PERMANENT, "Broken")
    rotate()
    with transaction() as db:
        control.retry(db, ids[1])
    end(claim(work.using(debounce=SECRET).dispatch(SECRET)))
    with pytest.raises(Refused, match="stale arguments"), transaction() as db:
        control.retry(db, ids[0])


@pytest.mark.parametrize("option", ["unique", "debounce"])
def test_key_meets_one_that_was_stored_in_clear(database, option):
    work = job("work")(lambda password: None)
    change(first := work.dispatch(SECRET), **{f"{option}_key": SECRET})
    assert work.using(**{option: SECRET}).dispatch(SECRET) == first


def test_processes_that_differ_in_their_current_key_take_one_lock(postgres):
    def locks():
        with transaction() as db:
            work.using(unique=SECRET).dispatch(SECRET)
            return db.execute(text("SELECT classid, objid FROM pg_locks WHERE locktype = 'advisory'")).all()

    work, old, new = job("work")(lambda password: None), settings().app_key, generate_key()
    assert locks() == []
    configure(APP_PREVIOUS_KEYS=new)
    before = locks()
    configure(APP_KEY=new, APP_PREVIOUS_KEYS=old)
    assert locks() == before != []


@pytest.mark.parametrize("released", [False, True])
@pytest.mark.parametrize("kind", [str, SecretStr])
def test_limits_hold_across_an_upgrade_and_a_rotation(database, kind, released):
    def work(word: SecretStr | str): ...

    narrow = job("narrow", concurrency=1, concurrency_key="word")(work)
    slow = job("slow", rate="1/hour", rate_key="word")(work)
    key = kind(SECRET)
    running, waiting, ended, held = (each.dispatch(key) for each in (narrow, narrow, slow, slow))
    if released:
        with transaction() as db:
            db.execute(update(runs).where(runs.c.job == "narrow").values(gate=bare_hash(key)))
            db.execute(update(runs).where(runs.c.job == "slow").values(rate_key=bare_hash(key)))
    running = started(running)
    end(started(ended))
    rotate()
    later, _ = narrow.dispatch(key), slow.dispatch(key)
    others = [narrow.dispatch(kind("other")), slow.dispatch(kind("other"))]

    assert admitted() == others
    end(running)
    assert admitted() == [waiting]
    end(started(waiting))
    assert admitted() == [later]
    assert run(held).state == "queued"


def test_doctor_finds_what_an_old_key_sealed_in_any_table(database, taskflow, monkeypatch):
    def problems():
        results = json.loads(taskflow("doctor", "--json", code=1))
        return sorted(each["problem"] for each in results if each["check"] == "stored runs" and each["problem"])

    monkeypatch.setattr(stored_data, "ROWS_BATCH", 2)
    work = job("work", rate="1/hour", rate_key="word")(lambda word: None)
    old, sealed, rate_key = settings().app_key, seal("{}"), work.limit_keys({"word": 1})["rate_key"]
    rotate()
    *_, run_id = work.using(tags=[sealed]).dispatch_many([{"word": 1}] * 5)
    change(run_id, hooks=[{"hooks": [{"arguments": sealed}]}], result=sealed, request_id=sealed)
    with transaction() as db:
        step = {"name": "a", "kind": "step", "after": 0, "started_at": clock.now(), "raised": sealed}
        db.execute(insert(steps).values(run_id=run_id, **step))
        for name, value in (("a", seal("1")), ("b", seal("1")), ("c", sealed)):
            db.execute(insert(signals).values(run_id=run_id, name=name, value=value, sent_at=db_now()))
        db.execute(insert(starts).values(job="work", rate_key=rate_key, counts_until=db_now(60)))
    assert (settings().app_previous_keys[0], problems()) == (old, [])

    configure(APP_PREVIOUS_KEYS=",")
    assert problems() == [
        f"1 row of taskflow_runs, such as run {run_id}: no key decrypts the hooks, result.",
        f"1 row of taskflow_signals, such as run {run_id}: no key decrypts the value.",
        "1 row of taskflow_starts, such as 1: no key decrypts the rate_key.",
        f"1 row of taskflow_steps, such as run {run_id}: no key decrypts the raised.",
    ]
