"""SQLite for one hub, or PostgreSQL for several. All that differs between them is in this file."""

import contextlib
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from alembic.util import CommandError
from sqlalchemy.dialects import postgresql, sqlite

from nodevet.agent import locks
from nodevet.agent.store import StoreError
from nodevet.errors import BadInput, extra
from nodevet.model import one_line

_MIGRATION_LOCK = 0x6E6F6465766574  # "nodevet"
# A hub that freezes in its turn must not hold up the others.
_POSTGRES_LIMITS = "SET idle_in_transaction_session_timeout = '10s'; SET statement_timeout = '60s'"


class Database:
    def __init__(self, url: str, state_dir: Path) -> None:
        try:
            parsed = sa.make_url(url) if url else sa.URL.create("sqlite", database=str(state_dir / "hub.db"))
        except (sa.exc.ArgumentError, ValueError):
            parsed = sa.URL.create("unknown")  # its own error would quote the password
        self.shared = parsed.get_backend_name().lower() in ("postgres", "postgresql")
        self._lock: int | None = None
        if "@" in (parsed.host or ""):
            raise BadInput("hub.database: write an @ in the password as %40")
        if self.shared:
            self.name = f"PostgreSQL's database {parsed.database or ''} at {parsed.host or 'its socket'}"
            limits = {"connect_timeout": 5, "tcp_user_timeout": 15_000, "keepalives_idle": 10, "keepalives_interval": 2}
            with extra("postgres", "a PostgreSQL URL"):
                self.engine = sa.create_engine(parsed.set(drivername="postgresql+psycopg"), connect_args=limits)
            sa.event.listen(self.engine, "connect", _prepare_postgres)
        elif parsed.get_backend_name() == "sqlite" and parsed.database not in (None, "", ":memory:"):
            self.name = os.path.abspath(str(parsed.database))
            path = Path(self.name)
            locks.make_folder(path.parent.parent, 0o755)
            locks.make_folder(path.parent, 0o700)
            try:
                self._lock = locks.hold(path.with_name(f"{path.name}.lock"), str(path))
            except BadInput:
                raise BadInput(f"another hub is using {path}; several hubs need PostgreSQL") from None
            self.engine = sa.create_engine(parsed, connect_args={"isolation_level": None})
            sa.event.listen(self.engine, "connect", _prepare_sqlite)
            sa.event.listen(self.engine, "begin", lambda connection: connection.exec_driver_sql("BEGIN"))
        else:
            raise BadInput("hub.database must be a URL such as postgresql://user@host/name or sqlite:////path/hub.db")

    @contextlib.contextmanager
    def transaction(self) -> Iterator[sa.Connection]:
        try:
            with self.engine.begin() as connection:
                yield connection
        except sa.exc.SQLAlchemyError as error:
            raise StoreError(one_line(f"cannot use {self.name}: {getattr(error, 'orig', None) or error}")) from None

    def migrate(self) -> None:
        config = Config()
        config.set_main_option("script_location", str(Path(__file__).with_name("migrations")).replace("%", "%%"))
        with self.transaction() as connection:
            if self.shared:
                connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_MIGRATION_LOCK)))
            config.attributes["connection"] = connection
            try:
                command.upgrade(config, "head")
            except CommandError:
                why = "was written by a newer nodevet, or by something else; it is unchanged"
                raise BadInput(f"{self.name} {why}") from None

    def clock(self, connection: sa.Connection) -> float:
        """One clock for all hubs."""
        if not self.shared:
            return time.time()
        return float(connection.exec_driver_sql("SELECT extract(epoch FROM clock_timestamp())").scalar_one())

    def close(self) -> None:
        self.engine.dispose()
        if self._lock is not None:
            os.close(self._lock)


def upsert(connection: sa.Connection, table: sa.Table, rows: list[dict[str, Any]], *, adding: bool = False) -> None:
    """With `adding`, the values are added to those of a row that exists."""
    insert = (postgresql if connection.dialect.name == "postgresql" else sqlite).insert(table)
    others = [column for column in table.columns if not column.primary_key]
    values = {c.name: c + insert.excluded[c.name] if adding else insert.excluded[c.name] for c in others}
    if rows:
        connection.execute(insert.on_conflict_do_update(index_elements=table.primary_key, set_=values), rows)


def _prepare_postgres(raw: Any, _: object) -> None:
    raw.execute(_POSTGRES_LIMITS)
    raw.commit()


def _prepare_sqlite(raw: Any, _: object) -> None:
    raw.execute("PRAGMA journal_mode = WAL")
