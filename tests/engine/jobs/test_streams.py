"""What one job does to its standard streams touches no other."""

import io
import os
import sys
from contextlib import redirect_stdout
from contextvars import Context
from pathlib import Path
from unittest import mock

from taskflow.jobs.output import Output
from taskflow.jobs.streams import captured


def test_redirection_outside_any_job_takes_no_jobs_output():
    redirection = redirect_stdout(taken := io.StringIO())
    with captured(output := Output()):
        Context().run(redirection.__enter__)
        print("the job's")
        Context().run(print, "another's")
        Context().run(redirection.__exit__, None, None, None)
    assert (output.text(), taken.getvalue()) == ("the job's\n", "another's\n")


def test_redirections_nest_and_can_be_undone():
    with captured(output := Output()):
        with mock.patch.object(sys, "stdout", io.StringIO()) as outer:
            with redirect_stdout(None):
                print("nowhere")
            print("outer")
        print("kept")
    assert (outer.getvalue(), output.text()) == ("outer\n", "kept\n")


def test_file_that_outlives_its_job_keeps_its_descriptor_and_no_other_stays_open():
    with captured(Output()):
        kept, unused = os.fdopen(sys.stdout.fileno(), "w"), int(sys.stdout.fileno())
    assert not Path(f"/dev/fd/{unused}").exists()
    with captured(later := Output()), kept:
        assert kept.fileno() not in [sys.stdout.fileno() for _ in range(4)]
        kept.write("stale")
    assert later.text() == ""
