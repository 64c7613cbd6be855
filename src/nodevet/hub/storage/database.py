"""SQLite for one hub, or PostgreSQL for several. All that differs between them is in this file."""

import contextlib
import logging
import os
import sqlite3
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from alembic.migration import MigrationContext
from alembic.util import CommandError
from sqlalchemy.dialects import postgresql, sqlite

from nodevet.errors import BadInput, StoreError, needs_extra
from nodevet.hub.storage import tables
from nodevet.hub.storage.files import SqliteFiles
from nodevet.model import one_line

_MIGRATION_LOCK = 0x6E6F6465766574  # "nodevet"
# A hub that freezes in a transaction must not hold up the others.
_POSTGRES_LIMITS = "SET idle_in_transaction_session_timeout = '10s'; SET statement_timeout = '60s'"
_CORRUPT = sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB
log = logging.getLogger(__name__)


class Database:
    def __init__(self, url: str, state_dir: Path) -> None:
        try:
            parsed = sa.make_url(url) if url else sa.URL.create("sqlite", database=str(state_dir / "hub.db"))
        except (sa.exc.ArgumentError, ValueError):
            parsed = sa.URL.create("unknown")  # its own error would quote the password
        self.shared = parsed.get_backend_name().lower() in ("postgres", "postgresql")
        self.lost = False  # it had to be made anew; `Replica` resets this and the next
        self.suspect = False  # somebody else has changed its files
        self._files: SqliteFiles | None = None
        self._failed = False
        self._corrupt = False
        if "@" in (parsed.host or ""):
            raise BadInput("hub.database: write an @ in the password as %40")
        if self.shared:
            self.name = f"PostgreSQL's database {parsed.database or ''} at {parsed.host or 'its socket'}"
            limits = {"connect_timeout": 5, "tcp_user_timeout": 15_000, "keepalives_idle": 10, "keepalives_interval": 2}
            with needs_extra("postgres", "a PostgreSQL URL"):
                self.engine = sa.create_engine(parsed.set(drivername="postgresql+psycopg"), connect_args=limits)
            sa.event.listen(self.engine, "connect", _prepare_postgres)
            sa.event.listen(self.engine, "handle_error", _drop_failed_connection)
            logging.getLogger("psycopg").setLevel(logging.ERROR)  # its warnings repeat the error that we report
        elif parsed.get_backend_name() == "sqlite" and parsed.database not in (None, "", ":memory:"):
            self.name = os.path.abspath(str(parsed.database))
            self._files = SqliteFiles(Path(self.name))
            self.lost = self._files.were_lost()
            self._files.lock()
            self.engine = sa.create_engine(parsed, connect_args={"isolation_level": None})
            sa.event.listen(self.engine, "connect", self._files.make_private)
            sa.event.listen(self.engine, "connect", _prepare_sqlite)
            sa.event.listen(self.engine, "begin", lambda connection: connection.exec_driver_sql("BEGIN"))
        else:
            raise BadInput("hub.database must be a URL such as postgresql://user@host/name or sqlite:////path/hub.db")

    @property
    def no_answer(self) -> str:
        return f"cannot use {self.name}: it is locked, or does not answer"

    @contextlib.contextmanager
    def transaction(self) -> Iterator[sa.Connection]:
        if self._files and self._files.damaged():
            raise StoreError(f"cannot use {self.name}: it was deleted, emptied or replaced")
        with self._store_errors(), self.engine.begin() as connection:
            yield connection

    @contextlib.contextmanager
    def writing(self) -> Iterator[sa.Connection]:
        """Opens a transaction for the one thread that writes. After a failure, it reconnects first."""
        try:
            with self._store_errors():
                self._reconnect_if_needed()
            with self.transaction() as connection:
                yield connection
            self._failed = False
        finally:
            if self._files:
                with contextlib.suppress(OSError):
                    self._files.remember()

    @contextlib.contextmanager
    def _store_errors(self) -> Iterator[None]:
        try:
            yield
        except (sa.exc.SQLAlchemyError, OSError, UnicodeError) as error:
            cause = getattr(error, "orig", None) or error
            code = getattr(cause, "sqlite_errorcode", 0) & 0xFF
            # On a full disk SQLite could not open its files again, and a lock is no fault of the connection.
            self._failed |= code not in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_BUSY)
            self._corrupt |= code in _CORRUPT
            raise StoreError(one_line(f"cannot use {self.name}: {cause}")) from None

    def _reconnect_if_needed(self) -> None:
        """Reconnects after a failure, since a connection may stay read-only, or hold a deleted file."""
        files = self._files
        try:
            if files:
                files.lock()
                if files.damaged() or files.touched() or self._corrupt:
                    self.suspect = True
                    self._failed = True
                    self._corrupt = True  # until it is checked
            if not self._failed:
                return
            if files:
                self.lost |= files.release(self.engine.dispose)
                if self._corrupt and not self._is_intact():
                    files.release(self.engine.dispose)
                    log.error("%s is corrupt, and is now %s", self.name, files.set_aside())
                    self.lost = True
                self._corrupt = False
            else:
                self.engine.dispose()
            self._make_what_is_missing()
        except BadInput as error:
            raise StoreError(str(error)) from None

    def _is_intact(self) -> bool:
        try:
            with self.engine.begin() as connection:
                return bool(connection.exec_driver_sql("PRAGMA quick_check(1)").scalar() == "ok")
        except sa.exc.DatabaseError as error:
            if getattr(error.orig, "sqlite_errorcode", 0) & 0xFF not in _CORRUPT:
                raise
            return False

    def _make_what_is_missing(self) -> None:
        with self._migrating() as (connection, config):
            missing = tables.metadata.tables.keys() - set(sa.inspect(connection).get_table_names())
            if MigrationContext.configure(connection).get_current_revision():
                command.upgrade(config, "head")
            else:
                command.stamp(config, "head")
            if missing:
                tables.metadata.create_all(connection)
            if connection.scalar(sa.select(tables.fleet.c.revision)) is None:
                connection.execute(tables.fleet.insert().values(id=1, revision=0))
        self.lost |= bool(missing)

    def migrate(self) -> None:
        with self._migrating() as (_, config):
            command.upgrade(config, "head")

    @contextlib.contextmanager
    def _migrating(self) -> Iterator[tuple[sa.Connection, Config]]:
        config = Config()
        config.set_main_option("script_location", str(Path(__file__).with_name("migrations")).replace("%", "%%"))
        with self.transaction() as connection:
            if self.shared:
                connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_MIGRATION_LOCK)))
            config.attributes["connection"] = connection
            try:
                yield connection, config
            except CommandError:
                why = "was written by a newer nodevet, or by something else; it is unchanged"
                raise BadInput(f"{self.name} {why}") from None

    def clock(self, connection: sa.Connection) -> float:
        """Returns the time by the one clock that all hubs share."""
        if not self.shared:
            return time.time()
        return float(connection.exec_driver_sql("SELECT extract(epoch FROM clock_timestamp())").scalar_one())

    def close(self) -> None:
        if self._files:
            self._files.release(self.engine.dispose)
            self._files.unlock()
        else:
            self.engine.dispose()


def upsert(connection: sa.Connection, table: sa.Table, rows: list[dict[str, Any]], *, adding: bool = False) -> None:
    """Inserts or replaces rows. With `adding`, the values are added to those of a row that exists."""
    insert = (postgresql if connection.dialect.name == "postgresql" else sqlite).insert(table)
    others = [column for column in table.columns if not column.primary_key]
    values = {c.name: c + insert.excluded[c.name] if adding else insert.excluded[c.name] for c in others}
    if rows:
        connection.execute(insert.on_conflict_do_update(index_elements=table.primary_key, set_=values), rows)


def _prepare_postgres(raw: Any, _: object) -> None:
    raw.execute(_POSTGRES_LIMITS)
    raw.commit()


def _drop_failed_connection(context: sa.engine.ExceptionContext) -> None:
    """Keeps a connection out of the pool after an error of the server or the network.

    If the server quits in the middle of a batch, psycopg's connection still looks open, but can't even roll back.
    """
    if isinstance(context.sqlalchemy_exception, sa.exc.OperationalError):
        context.is_disconnect = True


def _prepare_sqlite(raw: Any, _: object) -> None:
    raw.execute("PRAGMA journal_mode = WAL")
