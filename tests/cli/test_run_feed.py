from cli.run_feed import RunFeed
from taskflow import job
from tests.support.ledger import work_off


def test_feed_prints_each_change_once_and_nothing_of_a_run_that_has_not_started(database, capsys):
    @job("flaky", tries=2, backoff=[3600])
    def flaky() -> None:
        raise KeyError("gone")

    feed, fine = RunFeed(), job("fine")(lambda: None)
    fine.dispatch(), flaky.dispatch()
    work_off()
    fine.dispatch()
    capsys.readouterr()
    feed.print_changes()
    feed.print_changes()
    lines = [line.split()[2:5] for line in capsys.readouterr().out.splitlines()]
    assert lines == [["1", "fine", "done"], ["2", "flaky", "queued:"]]
