from types import SimpleNamespace

from taskflow.worker.keeper.unstarted import Unstarted
from taskflow.worker.process import WorkerProcess
from taskflow.worker.runners.choosing import Runners
from taskflow.worker.scope import Scope
from tests.support.waiting import wait_for


def test_process_whose_claiming_thread_is_stuck_retires_although_its_stand_in_works():
    keeper = SimpleNamespace(unstarted=Unstarted())
    role = SimpleNamespace(launcher=1, crowded=False, keeper=keeper)
    forker = SimpleNamespace(is_alive=lambda: True)
    runners = Runners(Scope(2, ()), None, forker, SimpleNamespace(is_away=lambda: False))
    process = WorkerProcess(role, Scope(2, ()), runners=runners)
    claiming = process._pipeline.claiming
    claiming._came_round_at = claiming.pool.used_at = -1000
    process.tend()
    wait_for(process._storing.ready.is_set)
    process._storing.stop()
    assert (process.draining, process.cause_to_retire().endswith("that thread is stuck.")) == (True, True)
