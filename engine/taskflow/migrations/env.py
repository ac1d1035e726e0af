"""What Alembic executes for each of its commands."""

from taskflow.migrations import ENGINE, can_be_compared, include_name, metadata

ENGINE.run_environment(
    target_metadata=metadata,
    include_object=can_be_compared,
    include_name=lambda name, kind, parents: kind != "table" or not include_name(name, kind, parents),
)
