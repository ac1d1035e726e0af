"""What differs between the releases of Click and Rich that the engine allows."""

import sys

import click
import pytest

from taskflow.cli.base import progress_bar
from taskflow.cli.main import built_in_commands, main


def test_bare_command_is_a_mistake_that_gets_the_help(capsys):
    with pytest.raises(SystemExit) as exit:
        main([])
    printed = capsys.readouterr()
    assert (exit.value.code, printed.out) == (2, "")
    assert printed.err.startswith("Usage: taskflow")
    assert "queue:work" in printed.err


def test_every_command_has_help_that_names_its_flags(taskflow):
    for name, command in built_in_commands().items():
        shown = taskflow(name, "--help")
        flags = [each.opts[0] for each in command.params if isinstance(each, click.Option) and not each.hidden]
        assert shown.startswith(f"Usage: taskflow {name}")
        assert [each for each in flags if each not in shown] == []


def test_progress_bar_is_drawn_on_a_terminal_with_its_label_as_text(capsys, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    with progress_bar("[bold]export") as update:
        update(1, 4)
    printed = capsys.readouterr().out
    assert "[bold]export" in printed
    assert "25%" in printed
