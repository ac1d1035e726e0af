from cli.run_feed import RunFeed
from taskflow import job
from taskflow.database import transaction
from taskflow.operations import cancel
from tests.support.ledger import change, work_off


def test_feed_prints_each_change_once_and_nothing_of_a_run_that_has_not_started(database, capsys):
    feed, fine = RunFeed(), job("fine")(lambda: None)
    fine.dispatch()
    work_off()
    with transaction() as db:
        cancel(db, fine.dispatch())
    change(fine.dispatch(), attempt=1)
    fine.dispatch()
    capsys.readouterr()
    feed.print_changes()
    feed.print_changes()
    lines = [line.split()[2:5] for line in capsys.readouterr().out.splitlines()]
    assert lines == [["1", "fine", "done"], ["2", "fine", "cancelled:"], ["3", "fine", "queued:"]]
