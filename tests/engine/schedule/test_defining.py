"""`schedule.command()`, and when entries may be defined."""

import pytest

from taskflow import job
from taskflow.base.errors import BadInput
from taskflow.cli.main import built_in_commands
from taskflow.schedule import schedule
from taskflow.schedule.registry import Schedule
from tests.support.site import configure
from workers.loading import load


def send(name: str, force: bool = False, count: int = 1) -> None:
    pass


def test_command_takes_a_job_or_a_name_and_a_list_of_words():
    emails = job("emails:send")(send)
    words = ["Taylor", "--force"]
    for given in [
        (emails, words),
        ("emails:send", words),
        ("emails:send Taylor", ["--force"]),
        (emails, " ".join(words)),
    ]:
        entry = Schedule().command(*given).daily().build()
        assert (entry.name, entry.target.arguments) == ("emails:send Taylor --force", {"name": "Taylor", "force": True})


def test_each_word_arrives_whole_and_an_internal_job_can_be_given():
    entry = Schedule().command(job("hidden", internal=True)(send), ["Ann O'Brien", "--count", 3]).daily().build()
    assert entry.target.arguments == {"name": "Ann O'Brien", "count": 3}


@pytest.mark.parametrize(
    ("given", "cause"), [((send, []), "schedule.call"), (("tasks:remind", {"--hours": 4}), "list of words")]
)
def test_command_refuses_a_function_or_a_mapping(given, cause):
    with pytest.raises(BadInput, match=cause):
        Schedule().command(*given)


def test_built_in_commands_are_refused_with_what_to_do():
    advice = {"queue:work": "schedule:run --work", "schedule:run": "crontab", "schedule:work": "crontab"}
    for name in built_in_commands():
        with pytest.raises(BadInput, match=f"own commands.*{advice.get(name, f'exec..taskflow {name}')}"):
            Schedule().command(f"{name.upper()} --flag").daily().build()


def test_job_may_share_an_area_with_built_in_commands():
    mine = job("queue:tidy")(lambda: None)
    assert Schedule().command("queue:tidy").daily().build().job is mine


def test_schedule_cannot_be_changed_after_loading_until_there_is_a_new_host(monkeypatch):
    monkeypatch.delattr(schedule, "close")  # the stand-in that lets other tests define entries late
    early = schedule.call(print).daily()
    load()
    before = list(schedule.entries())
    for late in (lambda: schedule.job("tasks:remind"), lambda: schedule.remove("print"), early.weekdays):
        with pytest.raises(BadInput, match=r"after loading.*TASKFLOW_MODULES.*operations"):
            late()
    assert list(schedule.entries()) == before
    configure()
    schedule.remove("print")


@pytest.mark.parametrize(
    ("name", "advice"), [("queue:listen", "schedule:run --work"), ("queue:nothing", "jobs:list|mean")]
)
def test_command_that_does_not_exist_is_not_recommended(name, advice):
    with pytest.raises(BadInput, match=advice):
        Schedule().command(name).daily().build()
