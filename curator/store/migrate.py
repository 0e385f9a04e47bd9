"""Database upgrades: a backup, then all migrations in one transaction."""

import secrets
import sqlite3
from contextlib import closing
from importlib import resources
from pathlib import Path

from alembic import command
from alembic.config import Config
from alembic.script import ScriptDirectory

from curator.errors import CuratorError
from curator.files import write_atomically
from curator.progress import log_info
from curator.store.database import Database, get_fact, read_revision, set_fact


def build_alembic_config(scripts: Path | None = None) -> Config:
    config = Config()
    config.set_main_option("script_location", str(scripts or resources.files("curator.migrations")).replace("%", "%%"))
    return config


def upgrade_database(database: Database, scripts: Path | None = None) -> None:
    """The revision is read under the write lock, so a concurrent upgrade never backs up the migrated database."""
    config = build_alembic_config(scripts)
    directory = ScriptDirectory.from_config(config)
    with database.write() as tx:
        revision = read_revision(tx)
        if revision == directory.get_current_head():
            return
        if revision and revision not in {script.revision for script in directory.walk_revisions()}:
            raise CuratorError(f"This workspace was written by a newer curator (format {revision}). Upgrade curator.")
        if revision and database.file:
            _back_up_database(database.file, revision)
        config.attributes["connection"] = tx
        command.upgrade(config, "head")
        if get_fact(tx, "key") is None:
            set_fact(tx, "key", secrets.token_hex(8))  # marks this workspace's media in Label Studio


def _back_up_database(path: Path, revision: str) -> None:
    backup = path.with_name(f"{path.name}.{revision}.backup")
    with (
        write_atomically(backup) as temporary_path,
        closing(sqlite3.connect(path)) as source,
        closing(sqlite3.connect(temporary_path)) as destination,
    ):
        source.backup(destination)
    log_info(f"Upgrading the workspace. The old database is kept as {backup.name}.")
