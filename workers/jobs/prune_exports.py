from typing import Annotated

from pydantic import Field

from shared.exports.pruning import prune_exports
from shared.exports.tables import KEPT_DAYS
from taskflow import Permanent, job
from taskflow.operations import plural


@job("exports:prune")
def prune(days: Annotated[int, Field(ge=0, le=36500)] = KEPT_DAYS) -> None:
    """Delete exports older than this many days, and stuck ones."""
    pruned = prune_exports(days)
    print(f"Deleted {plural(pruned.old, 'old export')} and {pruned.stuck} stuck in pending.")
    if pruned.stray_files:
        print(f"Deleted {plural(pruned.stray_files, 'file')} that belonged to no export.")
    if pruned.foreign_files:
        print(f"Left {pruned.foreign_files} of their files to the installation that this database came from.")
    if pruned.undeletable:
        print(*pruned.problems, sep="\n")
        raise Permanent(f"{plural(pruned.undeletable, 'file')} could not be deleted. The next prune tries again.")
