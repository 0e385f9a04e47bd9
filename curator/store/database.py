"""Database connections and transactions."""

import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

from sqlalchemy import URL, Connection, create_engine, delete, event, insert, inspect, select, text
from sqlalchemy.exc import ArgumentError, DBAPIError, IntegrityError, ProgrammingError
from sqlalchemy.pool import NullPool

from curator.errors import CuratorError
from curator.extras import format_install_hint
from curator.store.schema import facts, metadata

Transaction = Connection
FILE_NAME = "curator.db"
_BUSY_TIMEOUT_SECONDS = 600  # how long a writer waits for another; a heuristic
_PAGE_CACHE_KIB = 131_072  # per SQLite connection; a memory limit
_MIN_SQLITE_VERSION = (3, 35)  # for RETURNING and DROP COLUMN
_WRITER_LOCK_ID = 0x63757261  # PostgreSQL's advisory lock; arbitrary (ASCII "cura")

T = TypeVar("T")


class Database:
    """SQLite in the workspace directory, or the database at `url`. Write transactions are serialized."""

    def __init__(self, root: Path, url: str = "") -> None:
        self.file = None if url else root / FILE_NAME
        try:
            # No pooled connections: a workspace can then be moved or copied whenever no call is running.
            self.engine = create_engine(
                url or URL.create("sqlite", database=str(self.file)), poolclass=NullPool, hide_parameters=True
            )
        except (ArgumentError, ImportError) as error:
            hint = f" {format_install_hint('postgres')}" if isinstance(error, ImportError) else ""
            raise CuratorError(f"Cannot use store.url ({error}).{hint}") from error
        self.is_sqlite = self.engine.dialect.name == "sqlite"
        if self.is_sqlite:
            if sqlite3.sqlite_version_info < _MIN_SQLITE_VERSION:
                raise CuratorError(
                    f"curator needs SQLite 3.35 or later, and this Python has {sqlite3.sqlite_version}. "
                    "Use a newer Python, such as one from `uv python install`."
                )
            event.listen(self.engine, "connect", _configure_sqlite)

    def get_revision(self) -> str | None:
        with self.read() as tx:
            return read_revision(tx)

    def read(self) -> AbstractContextManager[Transaction]:
        return self._begin_transaction("BEGIN" if self.is_sqlite else "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")

    def write(self) -> AbstractContextManager[Transaction]:
        postgres_lock = f"SELECT pg_advisory_xact_lock({_WRITER_LOCK_ID})"
        return self._begin_transaction("BEGIN IMMEDIATE" if self.is_sqlite else postgres_lock)

    @contextmanager
    def _begin_transaction(self, begin_statement: str) -> Iterator[Transaction]:
        try:
            with self.engine.begin() as tx:
                tx.exec_driver_sql(begin_statement)
                yield tx
        except (IntegrityError, ProgrammingError):
            raise  # a bug in curator, so keep the traceback
        except DBAPIError as error:
            database_name = self.file or "The database"
            raise CuratorError(
                f"{database_name}: {str(error.orig).strip()}. The step in progress was undone."
            ) from error

    def purge_deleted_rows(self) -> None:
        """Rewrite PostgreSQL's tables and statistics without their dead rows. SQLite overwrites rows on deletion."""
        if not self.is_sqlite:
            with self.engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
                connection.exec_driver_sql(f"VACUUM (FULL, ANALYZE) {', '.join(metadata.tables)}")

    def check_integrity(self) -> list[str]:
        """Return the errors that SQLite's integrity and foreign key checks report."""
        if not self.is_sqlite:
            return []
        with self.read() as tx:
            errors = [line for (line,) in tx.exec_driver_sql("PRAGMA integrity_check") if line != "ok"]
            violations = tx.exec_driver_sql("PRAGMA foreign_key_check")
            return errors + [f"a row of {row.table} refers to a missing row of {row.parent}" for row in violations]


def _configure_sqlite(connection: sqlite3.Connection, _: object) -> None:
    connection.isolation_level = None  # `Database` issues BEGIN; the driver's implicit one comes too late
    connection.execute(f"PRAGMA busy_timeout={_BUSY_TIMEOUT_SECONDS * 1000}")
    for pragma in ("foreign_keys=ON", "secure_delete=ON", f"cache_size=-{_PAGE_CACHE_KIB}"):
        connection.execute(f"PRAGMA {pragma}")


def iter_chunks(values: Iterable[T], size: int = 10_000) -> Iterator[list[T]]:
    """Yield lists of up to `size` values. The default stays within SQLite's limit on bound parameters."""
    remaining = iter(values)
    while chunk := list(islice(remaining, size)):
        yield chunk


def read_revision(tx: Transaction) -> str | None:
    if not inspect(tx).has_table("alembic_version"):
        return None
    return tx.scalar(text("SELECT version_num FROM alembic_version"))


def get_fact(tx: Transaction, name: str) -> Any:
    return tx.scalar(select(facts.c.value).where(facts.c.name == name))


def set_fact(tx: Transaction, name: str, value: Any) -> None:
    tx.execute(delete(facts).where(facts.c.name == name))
    tx.execute(insert(facts).values(name=name, value=value))
