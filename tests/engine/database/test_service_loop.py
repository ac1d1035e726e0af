import logging
import threading

from taskflow.database.service_loop import ServiceLoop
from taskflow.worker.leaked_locks import recover_thread, release_logging_locks
from tests.support.waiting import wait_for


def test_duty_says_what_keeps_failing_until_a_round_succeeds():
    loop = ServiceLoop("divide")
    loop.perform(lambda: 1 / 0)
    assert (loop.trouble(0), loop.trouble(60)) == ("cannot divide: division by zero", None)
    assert (loop.perform(lambda: 7), loop.trouble(0), loop.ready.is_set()) == (7, None, True)


def test_duty_that_does_not_come_round_is_stuck():
    loop, door = ServiceLoop("pass", deadline=0.25), threading.Event()
    loop.start(lambda: door.wait() and 0.01)
    wait_for(lambda: loop.trouble(0) == "cannot pass: that thread is stuck")
    door.set()
    wait_for(lambda: not loop.is_stuck(0))
    loop.stop()


def test_thread_gives_up_only_the_locks_that_it_owns():
    handler, own, theirs, owned = logging.NullHandler(), threading.RLock(), threading.RLock(), []
    handler.lock = threading.RLock()

    def leak_and_release():
        for lock in (handler.lock, handler.lock, own):
            lock.acquire()
        for release in (release_logging_locks, recover_thread):
            release()
            owned.append((handler.lock._is_owned(), own._is_owned()))

    with theirs:
        thread = threading.Thread(target=leak_and_release)
        thread.start()
        thread.join()
        assert (owned, theirs._is_owned()) == ([(False, True), (False, False)], True)
