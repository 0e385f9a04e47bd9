"""Moving a workspace's rows from `curator.db` to the database at `store.url`."""

from pathlib import Path

from sqlalchemy import delete, func, insert, select

from curator.progress import log_info
from curator.store.database import FILE_NAME, Database, Transaction, iter_chunks
from curator.store.migrate import upgrade_database
from curator.store.schema import metadata, models, sets


def _has_data(tx: Transaction) -> bool:
    return any(tx.scalar(select(func.count()).select_from(table)) for table in (sets, models))


def transfer_rows(root: Path, target: Database) -> None:
    """Copy `curator.db` to `target` and rename it as a backup. If both have data, change neither and log that."""
    source = Database(root)
    upgrade_database(target)
    upgrade_database(source)
    with source.write() as source_tx, target.write() as target_tx:
        has_data = _has_data(source_tx)
        if _has_data(target_tx):
            if has_data:
                log_info(
                    f"store.url is set, so the sets and labels in {source.file} are not used. "
                    "Clear store.url to use them, or move that file out of the workspace."
                )
            return
        _copy_tables(source_tx, target_tx)
    backup = (root / FILE_NAME).replace(root / f"{FILE_NAME}.transferred.backup")
    if has_data:
        log_info(f"Copied the workspace's rows to the database at store.url. {FILE_NAME} is kept as {backup.name}.")


def _copy_tables(source: Transaction, target: Transaction) -> None:
    for table in metadata.sorted_tables:
        target.execute(delete(table))  # only `facts` has rows
        query = select(table).order_by(models.c.made_at) if table is models else select(table)  # parents first
        for rows in iter_chunks(source.execute(query)):
            target.execute(insert(table), [dict(zip(table.c.keys(), row, strict=True)) for row in rows])
        if target.dialect.name == "postgresql" and (column := table.autoincrement_column) is not None:
            sequence = func.pg_get_serial_sequence(table.name, column.name)
            target.execute(select(func.setval(sequence, func.max(column))))
