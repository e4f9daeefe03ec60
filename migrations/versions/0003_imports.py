"""Rows imported from other engines' files."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.create_table(
        "imports",
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
        *(sa.Column(name, sa.Text, nullable=False) for name in ("uid", "op")),
        sa.Column("content", sa.JSON, nullable=False),
    )
    op.create_index("ix_imports_uid", "imports", ["uid"], unique=True)
