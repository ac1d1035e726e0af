"""Create the tables"""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "deliveries",
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), nullable=False),
        sa.Column("message_id", sa.Text(), nullable=False),
        sa.Column("run_id", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), nullable=True),
        sa.Column("recipient", sa.Text(), nullable=False),
        sa.Column("subject", sa.Text(), nullable=False),
        sa.Column("status", sa.Text(), nullable=False),
        sa.Column("answer", sa.Text(), nullable=False),
        sa.Column("file", sa.Text(), nullable=True),
        sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
        sa.PrimaryKeyConstraint("id", name=op.f("deliveries_pkey")),
        sqlite_autoincrement=True,
    )
    op.create_index(op.f("deliveries_created_at_idx"), "deliveries", ["created_at"], unique=False)
    op.create_index(op.f("deliveries_message_id_idx"), "deliveries", ["message_id"], unique=False)
    op.create_table(
        "entries",
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("timing", sa.Text(), nullable=False),
        sa.Column("command", sa.Text(), nullable=True),
        sa.Column("owner", sa.Text(), nullable=True),
        sa.Column("since", sa.DateTime(timezone=True), nullable=False),
        sa.Column("planned_until", sa.DateTime(timezone=True), nullable=False),
        sa.Column("next_slot", sa.DateTime(timezone=True), nullable=True),
        sa.Column("last_skip", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), nullable=True),
        sa.PrimaryKeyConstraint("name", name=op.f("entries_pkey")),
    )
    op.create_index(op.f("entries_next_slot_idx"), "entries", ["next_slot"], unique=False)
    op.create_table(
        "forgotten",
        sa.Column("schedule", sa.Text(), nullable=False),
        sa.Column("slot", sa.DateTime(timezone=True), nullable=False),
        sa.PrimaryKeyConstraint("schedule", "slot", name=op.f("forgotten_pkey")),
    )
    op.create_table(
        "horizons",
        sa.Column("schedule", sa.Text(), nullable=False),
        sa.Column("slot", sa.DateTime(timezone=True), nullable=False),
        sa.PrimaryKeyConstraint("schedule", name=op.f("horizons_pkey")),
    )
    op.create_table(
        "incidents",
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), nullable=False),
        sa.Column("key", sa.Text(), nullable=False),
        sa.Column("finding", sa.JSON(), nullable=False),
        sa.Column("since", sa.DateTime(timezone=True), nullable=False),
        sa.Column("seen_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("raised_at", sa.DateTime(timezone=True), nullable=True),
        sa.Column("ended_at", sa.DateTime(timezone=True), nullable=True),
        sa.PrimaryKeyConstraint("id", name=op.f("incidents_pkey")),
        sqlite_autoincrement=True,
    )
    op.create_index(
        "incidents_open",
        "incidents",
        ["key"],
        unique=True,
        postgresql_where=sa.text("ended_at IS NULL"),
        sqlite_where=sa.text("ended_at IS NULL"),
    )
    op.create_table(
        "leases",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("connection_name", sa.Text(), nullable=False),
        sa.Column("details", sa.JSON(), nullable=False),
        sa.Column("started_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("renewed_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("expires_at", sa.DateTime(timezone=True), nullable=False),
        sa.PrimaryKeyConstraint("id", name=op.f("leases_pkey")),
    )
    op.create_table(
        "runs",
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), nullable=False),
        sa.Column("job", sa.Text(), nullable=False),
        sa.Column("queue", sa.Text(), nullable=False),
        sa.Column("arguments", sa.Text(), nullable=True),
        sa.Column("tries", sa.Integer(), server_default="1", nullable=False),
        sa.Column("backoff", sa.JSON(none_as_null=True), nullable=True),
        sa.Column("timeout", sa.Float(), nullable=True),
        sa.Column("hooks", sa.JSON(none_as_null=True), nullable=True),
        sa.Column("unique_key", sa.Text(), nullable=True),
        sa.Column("gate", sa.Text(), nullable=True),
        sa.Column("in_turn", sa.Boolean(), server_default=sa.text("false"), nullable=False),
        sa.Column("needs_entry", sa.Boolean(), server_default=sa.text("false"), nullable=False),
        sa.Column("in_maintenance", sa.Boolean(), server_default=sa.text("false"), nullable=False),
        sa.Column("request_id", sa.Text(), nullable=True),
        sa.Column("parent_id", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), nullable=True),
        sa.Column("is_hook", sa.Boolean(), server_default=sa.text("false"), nullable=False),
        sa.Column("schedule", sa.Text(), nullable=True),
        sa.Column("slot", sa.DateTime(timezone=True), nullable=True),
        sa.Column("last_slot", sa.DateTime(timezone=True), nullable=True),
        sa.Column("slots", sa.BigInteger(), nullable=True),
        sa.Column("state", sa.Text(), server_default="queued", nullable=False),
        sa.Column("held", sa.Boolean(), server_default=sa.text("false"), nullable=False),
        sa.Column("lifted", sa.Boolean(), server_default=sa.text("false"), nullable=False),
        sa.Column("lost", sa.Boolean(), server_default=sa.text("false"), nullable=False),
        sa.Column("attempt", sa.Integer(), server_default="0", nullable=False),
        sa.Column("failures", sa.Integer(), server_default="0", nullable=False),
        sa.Column("worker", sa.Text(), nullable=True),
        sa.Column("reason", sa.Text(), nullable=True),
        sa.Column("error", sa.Text(), nullable=True),
        sa.Column("output", sa.Text(), nullable=True),
        sa.Column("progress", sa.BigInteger(), nullable=True),
        sa.Column("progress_of", sa.BigInteger(), nullable=True),
        sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("run_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("started_at", sa.DateTime(timezone=True), nullable=True),
        sa.Column("finished_at", sa.DateTime(timezone=True), nullable=True),
        sa.CheckConstraint(
            "(state IN ('queued', 'running')) = (finished_at IS NULL)", name=op.f("runs_finished_check")
        ),
        sa.CheckConstraint("state <> 'running' OR worker IS NOT NULL", name=op.f("runs_worker_check")),
        sa.CheckConstraint(
            "state IN ('queued', 'running', 'done') OR reason IS NOT NULL", name=op.f("runs_reason_check")
        ),
        sa.CheckConstraint(
            "state IN ('queued', 'running', 'done', 'failed', 'skipped', 'cancelled')", name=op.f("runs_state_check")
        ),
        sa.PrimaryKeyConstraint("id", name=op.f("runs_pkey")),
        sqlite_autoincrement=True,
    )
    op.create_index(
        "runs_ended",
        "runs",
        ["state", "finished_at"],
        unique=False,
        postgresql_where=sa.text("finished_at IS NOT NULL"),
        sqlite_where=sa.text("finished_at IS NOT NULL"),
    )
    op.create_index(
        "runs_gated",
        "runs",
        ["job", "gate", "held", "run_at", "id"],
        unique=False,
        postgresql_where=sa.text("gate IS NOT NULL AND finished_at IS NULL"),
        sqlite_where=sa.text("gate IS NOT NULL AND finished_at IS NULL"),
    )
    op.create_index(
        "runs_live_of_entry",
        "runs",
        ["schedule", "slot"],
        unique=False,
        postgresql_where=sa.text("schedule IS NOT NULL AND finished_at IS NULL"),
        sqlite_where=sa.text("schedule IS NOT NULL AND finished_at IS NULL"),
    )
    op.create_index(
        "runs_lost",
        "runs",
        ["run_at"],
        unique=False,
        postgresql_where=sa.text("lost = true AND state = 'queued'"),
        sqlite_where=sa.text("lost = true AND state = 'queued'"),
    )
    op.create_index(
        "runs_of_entry",
        "runs",
        ["schedule", "id"],
        unique=False,
        postgresql_where=sa.text("schedule IS NOT NULL"),
        sqlite_where=sa.text("schedule IS NOT NULL"),
    )
    op.create_index("runs_of_job", "runs", ["job", "id"], unique=False)
    op.create_index(
        "runs_of_parent",
        "runs",
        ["parent_id"],
        unique=False,
        postgresql_where=sa.text("parent_id IS NOT NULL"),
        sqlite_where=sa.text("parent_id IS NOT NULL"),
    )
    op.create_index(
        "runs_running",
        "runs",
        ["worker"],
        unique=False,
        postgresql_where=sa.text("state = 'running'"),
        sqlite_where=sa.text("state = 'running'"),
    )
    op.create_index(
        "runs_slot",
        "runs",
        ["schedule", "slot"],
        unique=True,
        postgresql_where=sa.text("slot IS NOT NULL AND state != 'skipped'"),
        sqlite_where=sa.text("slot IS NOT NULL AND state != 'skipped'"),
    )
    op.create_index(
        "runs_unique",
        "runs",
        ["job", "unique_key"],
        unique=True,
        postgresql_where=sa.text("unique_key IS NOT NULL AND finished_at IS NULL"),
        sqlite_where=sa.text("unique_key IS NOT NULL AND finished_at IS NULL"),
    )
    op.create_index(
        "runs_waiting",
        "runs",
        ["queue", "run_at", "id"],
        unique=False,
        postgresql_where=sa.text("state = 'queued'"),
        sqlite_where=sa.text("state = 'queued'"),
    )
    op.create_table(
        "starts",
        sa.Column("job", sa.Text(), nullable=False),
        sa.Column("counts_until", sa.DateTime(timezone=True), nullable=False),
    )
    op.create_index(op.f("starts_job_counts_until_idx"), "starts", ["job", "counts_until"], unique=False)
    op.create_table(
        "switches",
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("since", sa.DateTime(timezone=True), nullable=False),
        sa.PrimaryKeyConstraint("name", name=op.f("switches_pkey")),
    )
    op.create_table(
        "throttles",
        sa.Column("key", sa.Text(), nullable=False),
        sa.Column("hits", sa.Integer(), nullable=False),
        sa.Column("ends_at", sa.DateTime(timezone=True), nullable=False),
        sa.PrimaryKeyConstraint("key", name=op.f("throttles_pkey")),
    )
    op.create_index(op.f("throttles_ends_at_idx"), "throttles", ["ends_at"], unique=False)
    op.create_table(
        "users",
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("email", sa.Text(), nullable=False),
        sa.Column("password_hash", sa.Text(), nullable=False),
        sa.Column("stamp", sa.Text(), nullable=False),
        sa.Column("admin", sa.Boolean(), nullable=False),
        sa.Column("active", sa.Boolean(), nullable=False),
        sa.Column("timezone", sa.Text(), nullable=False),
        sa.Column("reminders", sa.Boolean(), nullable=False),
        sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
        sa.PrimaryKeyConstraint("id", name=op.f("users_pkey")),
        sa.UniqueConstraint("email", name=op.f("users_email_key")),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "attempts",
        sa.Column("run_id", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), nullable=False),
        sa.Column("attempt", sa.Integer(), nullable=False),
        sa.Column("worker", sa.Text(), nullable=False),
        sa.Column("ending", sa.Text(), nullable=False),
        sa.Column("reason", sa.Text(), nullable=False),
        sa.Column("error", sa.Text(), nullable=True),
        sa.Column("traceback", sa.Text(), nullable=True),
        sa.Column("output", sa.Text(), nullable=True),
        sa.Column("started_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("finished_at", sa.DateTime(timezone=True), nullable=False),
        sa.ForeignKeyConstraint(["run_id"], ["runs.id"], name=op.f("attempts_run_id_fkey"), ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("run_id", "attempt", name=op.f("attempts_pkey")),
    )
    op.create_table(
        "exports",
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), nullable=False),
        sa.Column("user_id", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), nullable=False),
        sa.Column("format", sa.Text(), nullable=False),
        sa.Column("filters", sa.JSON(), nullable=False),
        sa.Column("idempotency_key", sa.Text(), nullable=True),
        sa.Column("run_id", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), nullable=True),
        sa.Column("status", sa.Text(), nullable=False),
        sa.Column("stuck", sa.Boolean(), nullable=False),
        sa.Column("file", sa.Text(), nullable=True),
        sa.Column("rows", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), nullable=True),
        sa.Column("error", sa.Text(), nullable=True),
        sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("finished_at", sa.DateTime(timezone=True), nullable=True),
        sa.CheckConstraint("(status = 'done') = (file IS NOT NULL)", name=op.f("exports_file_check")),
        sa.CheckConstraint("(status = 'failed') = (error IS NOT NULL)", name=op.f("exports_error_check")),
        sa.CheckConstraint("status IN ('pending', 'done', 'failed')", name=op.f("exports_status_check")),
        sa.ForeignKeyConstraint(["user_id"], ["users.id"], name=op.f("exports_user_id_fkey")),
        sa.PrimaryKeyConstraint("id", name=op.f("exports_pkey")),
        sa.UniqueConstraint("user_id", "idempotency_key", name=op.f("exports_user_id_idempotency_key_key")),
        sqlite_autoincrement=True,
    )
    op.create_index(
        "exports_pending",
        "exports",
        ["user_id"],
        unique=False,
        postgresql_where=sa.text("status = 'pending'"),
        sqlite_where=sa.text("status = 'pending'"),
    )
    op.create_index(
        "exports_stuck",
        "exports",
        ["id"],
        unique=False,
        postgresql_where=sa.text("stuck = true"),
        sqlite_where=sa.text("stuck = true"),
    )
    op.create_index(op.f("exports_user_id_id_idx"), "exports", ["user_id", "id"], unique=False)
    op.create_table(
        "notices",
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), nullable=False),
        sa.Column("incident_id", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), nullable=False),
        sa.Column("recovered", sa.Boolean(), nullable=False),
        sa.Column("recipient", sa.Text(), nullable=False),
        sa.Column("try_at", sa.DateTime(timezone=True), nullable=False),
        sa.ForeignKeyConstraint(
            ["incident_id"], ["incidents.id"], name=op.f("notices_incident_id_fkey"), ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("id", name=op.f("notices_pkey")),
        sa.UniqueConstraint(
            "incident_id", "recovered", "recipient", name=op.f("notices_incident_id_recovered_recipient_key")
        ),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "tasks",
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), nullable=False),
        sa.Column("title", sa.Text(), nullable=False),
        sa.Column("description", sa.Text(), nullable=True),
        sa.Column("status", sa.Text(), nullable=False),
        sa.Column("created_by", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), nullable=False),
        sa.Column("assigned_to", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), nullable=True),
        sa.Column("due_at", sa.DateTime(timezone=True), nullable=True),
        sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
        sa.CheckConstraint("status IN ('todo', 'in_progress', 'done')", name=op.f("tasks_status_check")),
        sa.ForeignKeyConstraint(["assigned_to"], ["users.id"], name=op.f("tasks_assigned_to_fkey")),
        sa.ForeignKeyConstraint(["created_by"], ["users.id"], name=op.f("tasks_created_by_fkey")),
        sa.PrimaryKeyConstraint("id", name=op.f("tasks_pkey")),
        sqlite_autoincrement=True,
    )
    op.create_index(op.f("tasks_assigned_to_due_at_idx"), "tasks", ["assigned_to", "due_at"], unique=False)
    op.create_index(op.f("tasks_assigned_to_id_idx"), "tasks", ["assigned_to", "id"], unique=False)
    op.create_index(op.f("tasks_created_by_id_idx"), "tasks", ["created_by", "id"], unique=False)
    op.create_index(op.f("tasks_due_at_idx"), "tasks", ["due_at"], unique=False)
    op.create_index(op.f("tasks_status_id_idx"), "tasks", ["status", "id"], unique=False)
    op.create_table(
        "tokens",
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), nullable=False),
        sa.Column("user_id", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), nullable=False),
        sa.Column("scope", sa.Text(), nullable=False),
        sa.Column("label", sa.Text(), nullable=True),
        sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
        sa.CheckConstraint("scope IN ('api', 'metrics')", name=op.f("tokens_scope_check")),
        sa.ForeignKeyConstraint(["user_id"], ["users.id"], name=op.f("tokens_user_id_fkey")),
        sa.PrimaryKeyConstraint("id", name=op.f("tokens_pkey")),
        sqlite_autoincrement=True,
    )
    op.create_index(op.f("tokens_user_id_idx"), "tokens", ["user_id"], unique=False)
