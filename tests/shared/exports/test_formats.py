import csv
import io
import json
import re
from datetime import UTC, datetime, timedelta
from zipfile import ZipFile

import openpyxl
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from sqlalchemy import delete, insert, update

from shared.exports import copying, xlsx_format
from shared.exports import rows as exports_rows
from shared.exports.formats import FORMATS
from shared.exports.layout import Layout
from shared.exports.rows import snapshot
from shared.settings import settings as app_settings
from shared.tasks.filters import TaskFilter
from shared.tasks.tables import Task
from shared.users.tables import User
from taskflow import clock
from taskflow.database import engine, transaction
from tests.support.people import person, task
from tests.support.site import configure

MOMENT = datetime(2030, 1, 2, 3, 4, 5, 999_999, tzinfo=UTC)


def export(user, kind, layout=None, **filters):
    with snapshot(user, TaskFilter(**filters), Layout(**layout or {}), lambda _: None) as rows:
        return b"".join(FORMATS[kind].write(rows))


def csv_rows(data, separator=","):
    return list(csv.DictReader(io.StringIO(data.decode("utf-8-sig"), newline=""), delimiter=separator))


def formulas_in(data):
    """The cells that are one under any usual separator, for a reader that heeds quotes and for one that does not."""
    text, cells = data.decode("utf-8-sig"), []
    for separator in ",;\t":
        cells += [cell for row in csv.reader(io.StringIO(text, newline=""), delimiter=separator) for cell in row]
        cells += [cell.strip('" ') for cell in re.split(f"[{separator}\r\n]", text)]
    return [cell for cell in cells if cell.lstrip(" \t\r\n").startswith(tuple("=+-@＝＋－＠"))]


def sheets(data):
    return openpyxl.load_workbook(io.BytesIO(data)).worksheets


def as_excel_reads(text):
    """openpyxl leaves the format's own _xHHHH_ escapes in an inline string."""
    return re.sub(r"_x([0-9A-Fa-f]{4})_", lambda match: chr(int(match[1], 16)), text or "")


def test_csv_is_exactly_this(database):
    ana, ben = person(), person("Ben")
    task(ana, 'Say "hi", twice', to=ben, description="a\nb", due_at=MOMENT, created_at=MOMENT)
    task(ben, "Not hers")
    task(ben, "Hers to do", to=ana, description="", status="done", created_at=MOMENT)
    assert export(ana, "csv").decode() == (
        "\ufeffid,title,description,status,creator,assignee,due_at,created_at\n"
        '1,"Say ""hi"", twice","a\nb",todo,Ana,Ben,2030-01-02 03:04:05,2030-01-02 03:04:05\n'
        "3,Hers to do,,done,Ben,Ana,,2030-01-02 03:04:05\n"
    )


def test_one_byte_order_mark_however_many_batches(database, monkeypatch):
    monkeypatch.setattr(exports_rows, "BATCH", 2)
    monkeypatch.setattr(copying, "CHUNK", 50)
    ana, titles = person(), ["Größe", "任务", "Party 🎉"] * 3
    for title in titles:
        task(ana, title)
    data = export(ana, "csv")
    assert (data.index(b"\xef\xbb\xbf"), data.count(b"\xef\xbb\xbf")) == (0, 1)
    assert [row["title"] for row in csv_rows(data)] == titles


def test_formulas_are_defused_in_csv_only(database):
    evil = person("=Eve", email="eve@example.com")
    titles = ["=1+1", "+1+1", "-1+1", "@SUM(1,1)", "\tx", "\rx", "\nx", "＝1", "＋1", "－1", "＠x"]
    for title in titles:
        task(evil, title, to=evil, description=title)
    found = [
        (row["title"], row["description"], row["creator"], row["assignee"]) for row in csv_rows(export(evil, "csv"))
    ]
    assert found == [(f"'{title}", f"'{title}", "'=Eve", "'=Eve") for title in titles]
    assert [json.loads(line)["title"] for line in export(evil, "jsonl").splitlines()] == titles
    cells = sheets(export(evil, "xlsx"))[0]["B"][1:]
    assert [(as_excel_reads(cell.value), cell.data_type) for cell in cells] == [(title, "s") for title in titles]


def test_no_cell_is_a_formula_whichever_separator_the_file_is_opened_with(database):
    eve = person("=Eve;=1", email="eve@example.com")
    defused = {
        "a;=1+1": "a;'=1+1",
        "a\n=2+2\r\n- b\r@c": "a\n'=2+2\r\n'- b\r'@c",
        'a,+1\t＝2;"=3"; =4': "a,'+1\t'＝2;\"'=3\"; '=4",
        "\t=1": "'\t'=1",
        "==1;;-1": "'==1;;'-1",
        "1+1=2, a-b; ana@example.com": "1+1=2, a-b; ana@example.com",
    }
    for title in defused:
        task(eve, title, to=eve, description=title)
    for separator in ",;\t":
        data = export(eve, "csv", {"separator": separator})
        assert formulas_in(export(eve, "csv", {"separator": separator, "columns": ["creator", "title"]})) == []
        assert (formulas_in(data), [row["title"] for row in csv_rows(data, separator)]) == ([], [*defused.values()])


@pytest.mark.processes
def test_any_text_survives_each_format_with_the_same_bytes_from_both_databases(request):
    urls = [app_settings().database_url]
    person()
    request.getfixturevalue("postgres")
    urls.append(app_settings().database_url)
    ana = person()
    awkward = [
        "\\.",
        '"',
        ",",
        "\r",
        "\n",
        " ",
        "_x000D_",
        "_x005F",
        "_x2",
        "_",
        "<r>",
        "</r>",
        "=",
        "-",
        "＠",
        "\\N",
        "\ufeff",
        "\uffff",
        "%s",
        ";",
        "\t",
        "\x01",
        "\x02",
        "\x03",
        "\x7f",
        "&",
    ]
    characters = st.characters(exclude_characters="\0", exclude_categories=["Cs"])
    texts = st.lists(st.sampled_from(awkward) | characters, min_size=1, max_size=6).map("".join)

    @settings(max_examples=25)
    @example(
        [
            "<r><t>a</t></r>",
            "http://example.com",
            "007",
            "null",
            "\x01\x02\x03\x7f%b",
            " a ",
            "_x0041_x0042_",
            "_x0041\r",
            "😀" * 16_000,
        ],
        ",",
    )
    @given(st.lists(texts, min_size=15, max_size=30), st.sampled_from(",;\t"))
    def survives(titles, separator):
        files, books = [], []
        for url in urls:
            configure(DATABASE_URL=url)
            with transaction() as db:
                db.execute(delete(Task))
                db.execute(update(User).values(name=titles[0]))
                for number, title in enumerate(titles, 1):
                    task(ana, title, id=number, description=title, created_at=MOMENT)
            files.append([export(ana, "csv", {"separator": separator}), export(ana, "jsonl")])
            books.append(list(sheets(export(ana, "xlsx"))[0].values))
        assert (files[0], books[0]) == (files[1], books[1])
        assert [json.loads(line)["title"] for line in files[0][1].decode("ascii").splitlines()] == titles
        read = [row["description"].replace("'", "") for row in csv_rows(files[0][0], separator)]
        assert (read, formulas_in(files[0][0])) == ([title.replace("'", "") for title in titles], [])
        assert [as_excel_reads(row[1]) for row in books[0][1:]] == titles

    survives()


def test_spreadsheet_has_real_dates_a_frozen_header_and_further_sheets(database, monkeypatch):
    monkeypatch.setattr(xlsx_format, "ROWS_PER_SHEET", 2)
    ana = person()
    for _ in range(5):
        task(ana, due_at=MOMENT)
    found = sheets(export(ana, "xlsx"))
    assert [[cell.value for cell in sheet["A"]] for sheet in found] == [["id", 1, 2], ["id", 3, 4], ["id", 5]]
    assert {sheet.freeze_panes for sheet in found} == {"A2"}
    assert found[2]["G2"].value == MOMENT.replace(microsecond=0, tzinfo=None)
    assert found[2].column_dimensions["B"].width > 40


def test_spreadsheet_leaves_missing_values_blank_and_numbers_days_as_excel_does(database):
    ana = person()
    days = [datetime(1900, 2, 28, 12, tzinfo=UTC), None, datetime(1900, 3, 1, tzinfo=UTC), MOMENT.replace(year=8999)]
    for due_at, description in zip(days, ["", "a", None, "b"], strict=True):
        task(ana, description=description, due_at=due_at, repeat=due_at and "daily")
    data = export(ana, "xlsx", {"columns": ["description", "due_at", "repeat", "assignee_id"]})
    walls = [each and each.replace(microsecond=0, tzinfo=None) for each in days]
    assert list(sheets(data)[0].values)[1:] == [
        (text, wall, wall and "daily", None) for text, wall in zip([None, "a", None, "b"], walls, strict=True)
    ]
    assert b"<v>59.5</v>" in ZipFile(io.BytesIO(data)).read("xl/worksheets/sheet1.xml")


def test_rows_of_blanks_are_not_all_held_at_once():
    assert len(xlsx_format._some(iter([b""] * 1_000_000))) < 10_000


def test_jsonl_has_exact_values_and_peoples_ids(database):
    ana = person()
    task(ana, description="", created_at=MOMENT)
    assert json.loads(export(ana, "jsonl")) == {
        **{"id": 1, "title": "A task", "description": "", "status": "todo", "creator": "Ana", "assignee": None},
        **{"due_at": None, "created_at": "2030-01-02 03:04:05", "creator_id": ana.id, "assignee_id": None},
    }


def test_filters_apply_and_an_admin_sees_all(database):
    admin, ana = person("Root", admin=True), person()
    for hours, status, assignee in [
        (1, "todo", ana),
        (5, "todo", ana),
        (5, "done", ana),
        (5, "todo", None),
        (9, "todo", ana),
    ]:
        task(ana, to=assignee, hours=hours, status=status)
    due = clock.now() + timedelta(hours=3)
    filters = {"status": "todo", "assigned_to": ana.id, "due_after": due, "due_before": due + timedelta(hours=4)}
    assert [row["id"] for row in csv_rows(export(admin, "csv", **filters))] == ["2"]


@pytest.mark.parametrize("kind", ["csv", "jsonl"])
def test_rows_come_from_one_snapshot(database, kind):
    ana = person()
    task(ana, "Before")
    with snapshot(ana, TaskFilter(), Layout(), lambda _: None) as rows:
        task(ana, "After")
        data = b"".join(FORMATS[kind].write(rows))
    assert (rows.total, b"Before" in data, b"After" in data) == (1, True, False)


def test_columns_separator_and_zone_are_chosen(database):
    ana = person(timezone="Asia/Tokyo")
    task(ana, "a;b", description="=1,\t2", due_at=MOMENT, created_at=MOMENT)
    layout = {"columns": ["Due at", "title", "description", "updated_at", "creator_id"], "timezone": "europe/berlin"}
    assert export(ana, "csv", layout | {"separator": ";"}).decode() == (
        "\ufeffdue_at;title;description;updated_at;creator_id\n"
        '2030-01-02 04:04:05;"a;b";"\'=1,\t2";2030-01-02 04:04:05;1\n'
    )
    assert export(ana, "csv", {"columns": "title,description", "separator": "tab"}).decode() == (
        '\ufefftitle\tdescription\n"a;b"\t"\'=1,\t2"\n'
    )
    assert export(ana, "jsonl", layout | {"columns": ["due_at"]}) == b'{"due_at":"2030-01-02 04:04:05+01:00"}\n'
    header, row = sheets(export(ana, "xlsx", layout))[0].rows
    wall = datetime.fromisoformat("2030-01-02 04:04:05")
    assert [cell.value for cell in header] == ["due_at", "title", "description", "updated_at", "creator_id"]
    assert [cell.value for cell in row] == [wall, "a;b", "=1,\t2", wall, 1]
    assert row[0].number_format.endswith('" Europe/Berlin"')
    assert sheets(export(ana, "xlsx"))[0]["G2"].number_format.endswith('" UTC"')


def test_text_is_quoted_for_a_reader_that_splits_at_commas_too(database):
    ana = person("Ana,2", email="ana@example.com")
    task(ana, "a,b", description="")
    layout = {"columns": "id,title,description,creator,assignee", "separator": ";"}
    assert export(ana, "csv", layout).splitlines()[1] == b'1;"a,b";;"Ana,2";'
    assert export(ana, "csv", {"columns": "title", "separator": "tab"}).splitlines()[1] == b'"a,b"'


def test_spreadsheet_holds_nothing_that_libreoffice_takes_for_a_short_escape():
    ana, titles = person(), ["logo_x2_final", "_xA_x1f_ & _xbad_", "_x9\r"]
    for title in titles:
        task(ana, title)
    data = export(ana, "xlsx")
    assert not re.search(rb"_x[0-9A-Fa-f]{1,3}_", ZipFile(io.BytesIO(data)).read("xl/worksheets/sheet1.xml"))
    assert [cell.value for cell in sheets(data)[0]["B"][1:]] == [*titles[:2], "_x9_x000D_"]


def test_single_column_loses_no_row(database):
    ana = person()
    for description in (None, "\\.", ""):
        task(ana, description=description)
    assert export(ana, "csv", {"columns": ["description"]}).decode() == '\ufeffdescription\n""\n"\\."\n""\n'
    assert export(ana, "csv", {"columns": ["due_at"]}).decode() == '\ufeffdue_at\n""\n""\n""\n'


@pytest.mark.parametrize("version", [13, 14])
def test_copy_places_times_as_python_does_around_every_clock_change(postgres, monkeypatch, version):
    ana, start = person(), datetime(2030, 3, 1, tzinfo=UTC)
    monkeypatch.setattr(engine().dialect, "server_version_info", (version,))
    halves = [start + timedelta(days=day, minutes=30 * half) for day in (9, 30, 36, 218, 240) for half in range(48)]
    times = [MOMENT.replace(year=1900), *halves, *(each - timedelta(microseconds=1) for each in halves)]
    with transaction() as db:
        db.execute(insert(Task), [{"title": "a", "created_by": ana.id, "due_at": each} for each in times])
    for name in ("CET", "America/St_Johns", "Australia/Lord_Howe", "Asia/Tokyo"):
        layout, zone = {"columns": ["due_at"], "timezone": name}, clock.parse_zone(name)
        expected = [each.astimezone(zone).isoformat(" ", "seconds") for each in times]
        assert [json.loads(line)["due_at"] for line in export(ana, "jsonl", layout).splitlines()] == expected
        assert [row["due_at"] for row in csv_rows(export(ana, "csv", layout))] == [each[:19] for each in expected]


def test_export_of_nothing_is_a_file_that_opens(database):
    ana, layout = person(), {"timezone": "Asia/Tokyo"}
    assert (csv_rows(export(ana, "csv", layout)), export(ana, "jsonl", layout)) == ([], b"")
    assert [sheet.max_row for sheet in sheets(export(ana, "xlsx", layout))] == [1]
