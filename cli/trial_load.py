"""Load the jobs and the schedule once, and write how that went to the file that is named. See `cli.sources`."""

import json
import os
import site
import sys
import sysconfig
import traceback
from pathlib import Path

from taskflow import Refused
from workers.loading import load


def main(report: Path) -> None:
    problem, files, wanted = None, [], []
    try:
        load()
    except BaseException as error:
        problem = str(error) if isinstance(error, Refused) else f"The jobs could not be loaded: {error!r}"
        cause = error.__cause__ or error
        # A module that failed is not in `sys.modules`.
        files += [frame.filename for frame in traceback.extract_tb(cause.__traceback__)]
        if isinstance(cause, SyntaxError) and cause.filename:
            files.append(cause.filename)
        if isinstance(cause, ImportError) and cause.name:
            wanted.append(cause.name)
    files += [str(getattr(module, "__dict__", {}).get("__file__")) for module in list(sys.modules.values())]
    libraries = (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())
    own = {str(Path(file).absolute()) for file in files if file.endswith(".py") and not file.startswith(libraries)}
    report.write_text(json.dumps({"problem": problem, "files": sorted(own), "wanted": wanted}))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
    os._exit(0)  # a thread that a job's file has started would keep the process
