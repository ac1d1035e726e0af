import random

import pytest
from sqlalchemy import Engine, event, update

from taskflow import BadInput, Limit, Postpone, broker, job
from taskflow.admission.starting import note_starts
from taskflow.database import transaction
from taskflow.database.schema import db_now
from taskflow.ledger.limit_tables import keys, starts
from taskflow.ledger.retention import prune_history
from tests.support.ledger import admit, claim, end, run
from tests.support.parts import Parts


def jobs_under(*limits, names=("push", "pull")):
    return [job(name, limits=list(limits))(lambda account=1: None) for name in names]


def start(run_id):
    claimed = claim(run_id)
    with transaction() as db:
        note_starts(db, [claimed])
    return claimed


def test_jobs_share_a_concurrency_and_take_turns_at_it(database):
    random.seed(1)
    push, pull = jobs_under(Limit("crm", concurrency=1))
    for each in (push, pull):
        each.using().dispatch_many([{}] * 20)
    order = []
    for _ in range(20):
        [run_id] = admit(push)
        order.append((claimed := start(run_id)).job)
        assert admit(pull) == []
        end(claimed)
    assert 4 < order.count("pull") < 16


def test_run_takes_a_place_under_all_its_limits_or_none(database):
    crm, mail = Limit("crm", concurrency=1), Limit("mail", rate="1/day")
    [both], [only_crm] = jobs_under(crm, mail, names=["both"]), jobs_under(crm, names=["crm"])
    first, _ = both.dispatch(), both.dispatch()
    assert admit(both) == [first]
    end(start(first))
    other = only_crm.dispatch()
    assert admit(both) == [other]


def test_limit_by_a_key_is_shared_for_each_value(database):
    push, pull = jobs_under(Limit("crm", rate="2/day").by("account"))
    ids = [push.dispatch(1), pull.dispatch(1)]
    assert sorted(admit(push)) == ids
    start(ids[0])
    push.dispatch(1), pull.dispatch(1)
    assert admit(pull) == []
    other = pull.dispatch(2)
    assert admit(push) == [other]


def test_runs_of_a_job_that_this_code_lacks_count_too(database):
    push, pull = jobs_under(Limit("crm", concurrency=1))
    theirs = pull.dispatch()
    assert admit(pull) == [theirs]
    del broker.actors["pull"]
    push.dispatch()
    assert admit(push) == []


@pytest.mark.parametrize("for_its_key", [False, True])
def test_postponed_limit_stops_even_what_was_admitted(database, for_its_key):
    crm = Limit("crm", concurrency=9).by("account")

    @job("push", limits=[crm], priority=1)
    def push(account: int):
        raise Postpone("429", seconds=60, limit=crm if for_its_key else Limit("crm"))

    [pull] = jobs_under(crm, names=["pull"])
    push.dispatch(1)
    same, other, parts = pull.dispatch(1), pull.dispatch(2), Parts(threads=1)
    parts.execute(*parts.take().values())
    assert [each for _ in range(3) for each in parts.take()] == ([other] if for_its_key else [])
    assert run(same).attempt == 0
    assert run(same).reason.startswith("Waits because the limit crm was postponed until ")
    with transaction() as db:
        db.execute(update(keys).values(postponed_until=db_now(-1)))
    assert same in admit(pull)


def test_sum_of_starts_follows_their_window_whoever_deletes_them(database):
    work = job("work", rate="3/day")(lambda: None)
    ids = work.using().dispatch_many([{}] * 9)
    for tidy in (lambda: None, lambda: prune_history(days=1, failed_days=1), lambda: None):
        assert sorted(admit(work)) == ids[:3]
        for _ in range(3):
            end(start(ids.pop(0)))
            assert admit(work) == []
        with transaction() as db:
            db.execute(update(starts).values(counts_until=db_now(-1)))
        tidy()


def test_admitting_reads_neither_a_full_window_nor_a_backlog():
    work = job("work", rate="9000/day", fair_key="tenant", limits=[Limit("crm", concurrency=9)])(lambda tenant: None)

    def steps_of_sqlite():
        steps = []

        def count(connection):
            connection.connection.set_progress_handler(lambda: steps.append(1), 10)

        event.listen(Engine, "begin", count)
        [run_id] = admit(work)
        event.remove(Engine, "begin", count)
        end(start(run_id))
        return len(steps)

    work.using().dispatch_many([{"tenant": 1}] * 9)
    few = [steps_of_sqlite() for _ in range(2)][-1]
    work.using().dispatch_many([{"tenant": 1}] * 3000)
    with transaction() as db:
        db.execute(starts.insert().values(counts_until=db_now(999)), [{"job": "work"}] * 3000)
    assert [steps_of_sqlite() for _ in range(2)][-1] < 1.5 * few


def test_limits_that_make_no_sense_are_refused():
    jobs_under(Limit("crm", rate="1/s"))
    for limits, why in [
        ([Limit("CRM", rate="2/s")], "defined twice, with other terms"),
        (Limit("mail"), "is a list"),
        ([Limit("mail").by("acount")], "a parameter's name, not 'acount'"),
        ([Limit("mail"), Limit("mail")], "each once"),
    ]:
        with pytest.raises(BadInput, match=why):
            job("other", limits=limits)(lambda account: None)
