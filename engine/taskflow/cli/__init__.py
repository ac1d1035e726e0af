"""The `taskflow` command."""

from taskflow.cli.base import ID, TASKFLOW, command, json_option, progress_bar, show

__all__ = ["ID", "TASKFLOW", "command", "json_option", "progress_bar", "show"]
