"""The first schema."""

from alembic import op
from sqlalchemy import BigInteger, Column, Double, Integer, Text

revision = "0001"
down_revision = None


def upgrade() -> None:
    fleet = op.create_table(
        "fleet", Column("id", Integer, primary_key=True), Column("revision", BigInteger, nullable=False)
    )
    op.bulk_insert(fleet, [{"id": 1, "revision": 0}])
    op.create_table(
        "records",
        Column("shelf", Text, primary_key=True),
        Column("name", Text, primary_key=True),
        Column("revision", BigInteger, nullable=False, index=True),
        Column("written", Double, nullable=False),
        Column("data", Text),
    )
    op.create_table(
        "events",
        Column("seq", BigInteger().with_variant(Integer, "sqlite"), primary_key=True),
        Column("node", Text, nullable=False),
        Column("time", Double, nullable=False, index=True),
        Column("received", Double, nullable=False, index=True),
        Column("origin", Text, nullable=False),
        Column("type", Text, nullable=False),
        Column("code", Text, nullable=False),
        Column("data", Text, nullable=False),
    )
    op.create_index("ix_events_node_time", "events", ["node", "time"])
    op.create_table(
        "tallies",
        Column("day", Integer, primary_key=True),
        Column("node", Text, primary_key=True),
        Column("what", Text, primary_key=True),
        Column("count", Integer, nullable=False),
    )
    op.create_table("samples", Column("time", Double, primary_key=True), Column("counts", Text, nullable=False))
