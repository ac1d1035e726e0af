import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from sqlalchemy import Text, func, literal, select, text
from sqlalchemy.exc import DBAPIError

from taskflow.database import after_commit, reading, transaction
from taskflow.database.naming import connection_name
from taskflow.database.schema import among


def test_action_follows_only_the_outermost_commit(database):
    done = []
    with transaction() as db:
        with transaction():
            after_commit(db, lambda: done.append("committed"))
        assert done == []
    with suppress(KeyError), transaction() as db:
        with transaction():
            after_commit(db, lambda: done.append("rolled back"))
        raise KeyError
    assert done == ["committed"]


def test_sql_errors_hide_their_parameters(database):
    with pytest.raises(DBAPIError) as failure, reading() as db:
        db.execute(text("SELECT :value FROM nowhere"), {"value": "hunter2"})
    assert "hunter2" not in str(failure.value)


def backend(answers=None):
    with transaction() as db:
        pid = db.scalar(select(func.pg_backend_pid()))
    return answers.put(pid) if answers else pid


def test_no_connection_is_shared_with_a_forked_child(postgres):
    forking = multiprocessing.get_context("fork")
    answers = forking.SimpleQueue()
    idle = backend()
    with transaction():
        busy = backend()
        children = [forking.Process(target=backend, args=(answers,)) for _ in range(4)]
        for child in children:
            child.start()
        theirs = {answers.get() for _ in children}
        for child in children:
            child.join()
        assert backend() == busy, "the parent's transaction is unharmed"
    assert len(theirs - {idle, busy}) == 4


def name_from_many_threads(answers):
    together = threading.Barrier(4)
    with ThreadPoolExecutor(4) as pool:
        answers.put(set(pool.map(lambda _: (together.wait(), connection_name())[1], range(4))))


@pytest.mark.processes
def test_each_process_gives_its_connections_one_name_of_its_own():
    """A frozen worker's transactions are found by it."""
    forking = multiprocessing.get_context("fork")
    answers, names = forking.SimpleQueue(), [connection_name()]
    for _ in range(10):
        child = forking.Process(target=name_from_many_threads, args=(answers,))
        child.start()
        names += answers.get()
        child.join()
    assert len(names) == len(set(names)) == 11


def test_any_text_is_found_among_a_list(database):
    texts = ["plain", "Zürich 東京", 'a "b", {c} \\ d', "two\nlines", "NULL", ""]
    with reading() as db:
        assert all(db.scalar(select(among(literal(each, Text), "texts", texts))) for each in texts)
        assert not db.scalar(select(among(literal("other", Text), "texts", texts)))
