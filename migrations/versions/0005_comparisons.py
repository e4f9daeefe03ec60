"""The results of `compare`."""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    op.create_table(
        "comparisons",
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
        *(sa.Column(name, sa.Text, nullable=False) for name in ("uid", "channel")),
        sa.Column("content", sa.JSON, nullable=False),
    )
    op.create_index("ix_comparisons_uid", "comparisons", ["uid"], unique=True)
