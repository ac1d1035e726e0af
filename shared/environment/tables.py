from sqlalchemy import Boolean, CheckConstraint, Column, Integer, Table

from shared.schema import metadata

# One row, which says whether a deployment uses this database. See `guard.py`.
environment = Table(
    "service_environment",
    metadata,
    Column("id", Integer, primary_key=True, autoincrement=False),
    Column("deployed", Boolean),  # null if nobody has said, and local processes may use it but not erase it
    CheckConstraint("id = 1", name="one_row"),
)
