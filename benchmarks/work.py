"""The work that TaskFlow and its peers are given. It imports none of them."""

import time
from pathlib import Path


def note_start(sent_at: float) -> None:
    """Append how long this job took to start."""
    waited = time.time() - sent_at
    with Path("starts").open("a") as file:
        file.write(f"{waited}\n")


def mark(name: str) -> None:
    """Record when a drain reached its first or its last job."""
    Path(name).write_text(str(time.time()))
