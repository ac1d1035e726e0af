"""The supervisor's own loop, with no worker under it."""

import os
import signal

import pytest

from taskflow.worker import supervisor


def test_signal_that_comes_while_it_looks_at_its_launcher_is_not_lost(monkeypatch):
    def is_alive(_launcher):
        assert not looks, "it has gone on"
        looks.append(handlers[signal.SIGTERM]())
        return True

    handlers, looks = {}, []
    monkeypatch.setattr(signal, "signal", handlers.__setitem__)
    monkeypatch.setattr(supervisor, "_is_alive", is_alive)
    monkeypatch.setattr(supervisor.Supervisor, "_lacks_a_worker", lambda _: False)
    with pytest.raises(SystemExit):
        supervisor.Supervisor(os.getpid(), 1, 0, lambda: None).run()
