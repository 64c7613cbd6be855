"""The schema as it is today. A change here needs a migration. Times are seconds since 1970, by the hub's clock."""

from sqlalchemy import BigInteger, Column, Double, Index, Integer, MetaData, Table, Text

metadata = MetaData()

# One row. Its lock lets one hub write at a time, so revisions are committed in order.
fleet = Table(
    "fleet", metadata, Column("id", Integer, primary_key=True), Column("revision", BigInteger, nullable=False)
)

# The present: the records of each `RecordTable`, whose name is in `shelf`, as JSON.
# NULL in `data` tells the other hubs of a removal.
records = Table(
    "records",
    metadata,
    Column("shelf", Text, primary_key=True),
    Column("name", Text, primary_key=True),
    Column("revision", BigInteger, nullable=False, index=True),
    Column("written", Double, nullable=False),
    Column("data", Text),
)

events = Table(
    "events",
    metadata,
    Column("seq", BigInteger().with_variant(Integer, "sqlite"), primary_key=True),
    Column("node", Text, nullable=False),
    Column("time", Double, nullable=False, index=True),
    Column("received", Double, nullable=False, index=True),
    Column("origin", Text, nullable=False),  # the node's own id and time for it
    Column("type", Text, nullable=False),
    Column("code", Text, nullable=False),
    Column("data", Text, nullable=False),
    Index("ix_events_node_time", "node", "time"),
)

# Counts by day, for the lemons: a month of a large fleet's events is too much to read for each question.
tallies = Table(
    "tallies",
    metadata,
    Column("day", Integer, primary_key=True),
    Column("node", Text, primary_key=True),
    Column("what", Text, primary_key=True),
    Column("count", Integer, nullable=False),
)

# How many nodes were in each state.
samples = Table("samples", metadata, Column("time", Double, primary_key=True), Column("counts", Text, nullable=False))
