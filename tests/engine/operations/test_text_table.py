from taskflow.operations.text_tables import text_table


def test_text_is_neither_styled_nor_wrapped_whatever_the_terminal(monkeypatch):
    for name, value in {"COLUMNS": "10", "FORCE_COLOR": "1", "TERM": "dumb"}.items():
        monkeypatch.setenv(name, value)
    long = "word " * 99 + "end"
    table = text_table(["Name", "[b]On"], [("[red]:smile:", True), ("山田", None), ("", long)])
    assert table.splitlines() == [
        "Name         | [b]On",
        "-------------+-" + "-" * len(long),
        "[red]:smile: | yes",
        "山田         |",
        f"             | {long}",
    ]
