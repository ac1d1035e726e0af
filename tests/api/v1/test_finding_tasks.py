"""Filters, orders and pages, and days that depend on who asks."""

import itertools
import random
from datetime import timedelta

import pytest
import time_machine
from sqlalchemy import select, text

from shared.migrations import migrate
from shared.tasks.filters import STATUSES, TaskFilter
from shared.tasks.listing import cursor_after, list_tasks
from shared.tasks.tables import SEARCH_INDEX, Task
from taskflow import clock
from taskflow.database import reading, transaction
from tests.support.people import client, person, task
from tests.support.site import configure

TASKS = "/api/v1/tasks"


def titles(api, **query):
    reply = api.get(TASKS, query_string=query)
    assert reply.status_code == 200, reply.json
    return [each["title"] for each in reply.json["data"]]


@pytest.mark.parametrize(
    ("zone", "day", "first", "last"),
    [
        ("America/Los_Angeles", "2 Jan 2041", "2041-01-02 08:00:00", "2041-01-03 07:59:59"),
        ("Europe/Berlin", "2040/3/25", "2040-03-24 23:00:00", "2040-03-25 21:59:59"),  # 23 hours long
        ("America/Havana", "2040-03-11", "2040-03-11 05:00:00", "2040-03-12 03:59:59"),  # with no midnight
        ("America/Santiago", "2040-04-07", "2040-04-07 03:00:00", "2040-04-08 03:59:59"),  # its last hour twice
    ],
)
def test_bare_date_is_that_day_in_the_callers_zone(zone, day, first, last):
    ana = person(timezone=zone)
    api, second = client(ana), timedelta(seconds=1)
    assert api.post(TASKS, json={"title": "last", "due_at": day}).json["due_at"] == last
    assert api.post(TASKS, json={"title": "first", "due_at": first}).json["due_at"] == first
    task(ana, "before", due_at=clock.parse_instant(first) - second)
    task(ana, "after", due_at=clock.parse_instant(last) + second)
    assert titles(api, due_after=day, due_before=day) == ["last", "first"]
    assert api.patch(f"{TASKS}/3", json={"due_at": day}).json["due_at"] == last


def test_task_may_be_due_today_and_a_done_one_in_the_past():
    with time_machine.travel(clock.parse_instant("2040-01-02 03:00")):
        api = client(person(timezone="America/Los_Angeles"))
        assert api.post(TASKS, json={"title": "Today", "due_at": "2040-01-01"}).status_code == 201
        yesterday = {"title": "Yesterday", "due_at": "2039-12-31"}
        assert api.post(TASKS, json=yesterday).status_code == 422
        assert api.post(TASKS, json=yesterday | {"status": "done"}).json["due_at"] == "2040-01-01 07:59:59"
        assert [api.patch(f"{TASKS}/{id}", json={"due_at": "2039-01-01"}).status_code for id in (1, 2)] == [422, 200]


def test_updated_at_moves_with_a_change_and_only_then(database):
    ana = person()
    with time_machine.travel(clock.parse_instant("2040-01-02 03:00"), tick=False) as time:
        api = client(ana)
        assert api.post(TASKS, json={"title": "Call"}).json["updated_at"] == "2040-01-02 03:00:00"
        for change in ({"status": "done"}, {"title": "Call"}):
            time.shift(60)
            assert api.patch(f"{TASKS}/1", json=change).json["updated_at"] == "2040-01-02 03:01:00"
        assert api.get(f"{TASKS}/1").json["updated_at"] == "2040-01-02 03:01:00"


def test_search_finds_each_word_in_any_case_and_takes_no_sign_for_a_pattern(database):
    ana = person()
    signs = r"50% a_b (x|y) [z] c\d ^$ {1} .* +? #~&-"
    for title in ("Größe ÄNDERN", "Cafe\u0301 menu", "任务清单", "ΟΔΟΣ", signs, "500 axb x z c1"):
        task(ana, title)
    task(ana, "Budget", description="Ask\nFinance")
    task(person("Ben"), "Ben's budget")
    api = client(ana)
    expected = {"änder": "Größe ÄNDERN", "CAFÉ": "Cafe\u0301 menu", "清单": "任务清单", "οδος": "ΟΔΟΣ"}
    for q, title in (expected | {" finance  BUDG ": "Budget"} | dict.fromkeys(signs.split(), signs)).items():
        assert titles(api, q=q) == [title], q
    assert titles(api, q="budget menu") == []
    task(ana, "STRASSE")
    assert (titles(api, q="GRÖSSE"), titles(api, q="Straße")) == (["Größe ÄNDERN"], ["STRASSE"])


def test_filters_are_read_as_people_type_them(database):
    ana, ben = person(), person("Ben")
    task(ben, "late", to=ana, hours=-1)
    task(ben, "begun", to=ana, hours=-2, status="in_progress")
    task(ana, "finished", to=ana, hours=-3, status="done")
    task(ana, "nobody's")
    task(ana, "Ben's", to=ben, hours=1)
    api = client(ana)
    assert titles(api, assigned_to=" Me", status="In progress, todo,", sort=" DUE_AT") == ["begun", "late"]
    assert titles(api, assigned_to="none") == ["nobody's"]
    assert titles(api, overdue="true") == ["late", "begun"]
    assert titles(api, overdue="false") == ["finished", "nobody's", "Ben's"]
    assert titles(api, overdue="true", status="done") == []
    for query in ("status=todo,later", "assigned_to=you", "assigned_to=0", "sort=title", "q=" + "a+" * 11, "q=%00"):
        assert list(api.get(f"{TASKS}?{query}").json["fields"]) == [query.partition("=")[0]]
    for cursor in ("3", "-due_at.1.1", f"due_at.{10**18}.1", f"due_at..{2**63}"):
        assert "same sort" in api.get(f"{TASKS}?sort=due_at&cursor={cursor}").json["error"]


def test_pages_hold_what_a_plain_sort_would_for_every_order_and_filter(database):
    dice, now = random.Random(1), clock.now()
    root, ana, ben = person("Root", admin=True), person(), person("Ben")
    with transaction():
        everything = [
            task(
                dice.choice([ana, ben]),
                to=dice.choice([ana, ben, None]),
                status=dice.choice(STATUSES),
                due_at=dice.choice([None, *(now + timedelta(days=days) for days in (-30_000, -1, 1))]),
            )
            for _ in range(40)
        ]
    filters = [
        ({}, lambda _: True),
        (
            {"status": "todo,done", "assigned_to": ana.id},
            lambda t: t.status != "in_progress" and t.assigned_to == ana.id,
        ),
        ({"assigned_to": ben.id}, lambda t: t.assigned_to == ben.id),
        ({"overdue": True}, lambda t: t.status != "done" and t.due_at and t.due_at < now),
    ]
    for user, sort, (only, matches) in itertools.product([root, ana], ["id", "-id", "due_at", "-due_at"], filters):
        seen = [t for t in everything if matches(t) and (user.admin or user.id in (t.created_by, t.assigned_to))]
        seen.sort(key=lambda t: (t.due_at or now, t.id) if "due" in sort else t.id, reverse=sort[0] == "-")
        seen.sort(key=lambda t: "due" in sort and t.due_at is None)
        found, cursor = [], None
        with reading() as db:
            while page := list_tasks(db, user, TaskFilter(**only), sort=sort, cursor=cursor, limit=7):
                found, cursor = found + page, cursor_after(page[-1], sort)
        assert [t.id for t in found] == [t.id for t in seen] != [], (user.name, sort, only)


def test_next_page_does_not_shift_when_earlier_tasks_come_and_go():
    ana = person()
    for hours in (4, 3, 2, 1):
        task(ana, f"{hours} h", hours=hours)
    api = client(ana)
    first = api.get(f"{TASKS}?sort=due_at&limit=2").json
    api.delete(f"{TASKS}/{first['data'][-1]['id']}")
    for _ in range(2):
        task(ana, "sooner", hours=0.5)
    assert titles(api, sort="due_at", cursor=first["next"]) == ["3 h", "4 h"]


def test_search_can_use_its_index(postgres):
    search = select(Task.id).where(*TaskFilter(q="Budget").conditions(person()))
    with reading() as db:
        db.execute(text("SET LOCAL enable_seqscan = off"))
        query = search.compile(db.connection(), compile_kwargs={"literal_binds": True})
        assert SEARCH_INDEX in str(db.connection().exec_driver_sql(f"EXPLAIN {query}").all())


def test_role_that_may_not_add_extensions_still_migrates_and_searches(postgres, caplog):
    name = postgres.new_database()
    postgres.sql(f"CREATE ROLE {name} LOGIN; GRANT ALL ON SCHEMA public TO {name}", name)
    configure(DATABASE_URL=postgres.url(name).replace("postgres@", f"{name}@"))
    migrate()
    assert "pg_trgm cannot be used: permission denied" in caplog.text
    task(ana := person(), "Budget")
    assert titles(client(ana), q="budg") == ["Budget"]


def test_server_without_the_extensions_files_still_migrates(postgres, caplog):
    name = postgres.new_database()
    postgres.sql(
        """CREATE FUNCTION refuse() RETURNS event_trigger LANGUAGE plpgsql
            AS 'BEGIN RAISE undefined_file USING MESSAGE = ''could not open extension control file''; END';
        CREATE EVENT TRIGGER as_on_14 ON ddl_command_start WHEN TAG IN ('CREATE EXTENSION')
            EXECUTE FUNCTION refuse()""",
        name,
    )
    configure(DATABASE_URL=postgres.url(name))
    migrate()
    assert "pg_trgm cannot be used: could not open" in caplog.text
