"""The store and its migrations, on SQLite and on a real PostgreSQL."""

import os
import shutil
import sqlite3
import subprocess
import tempfile
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import datetime
from pathlib import Path

import numpy as np
import pytest
from alembic import command
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import MetaData, create_engine, inspect, text

from curator import CuratorError, Workspace
from curator.store import annotations, database, migrate, schema
from curator.store.arrays import ArrayCache, to_key_array
from kit.sounds import submit_labels, write_clips
from kit.studio import find_free_port

NEXT_MIGRATION = """
import sqlalchemy as sa
from alembic import op
revision, down_revision = "next", "{head}"
def upgrade():
    op.add_column("annotations", sa.Column("note", sa.Text))
    {last_step}
"""


@pytest.fixture(scope="module")
def postgres_url():
    initdb = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    if not initdb:
        pytest.skip("PostgreSQL's server is not installed.")
    user, port = "postgres" if os.geteuid() == 0 else None, find_free_port()  # it refuses to run as root
    with tempfile.TemporaryDirectory() as directory:

        def run_program(program, *arguments):
            argv = [Path(initdb).resolve().with_name(program), "-D", directory, *arguments]
            subprocess.run(argv, user=user, cwd=directory, check=True, stdout=subprocess.DEVNULL)

        if user:
            shutil.chown(directory, user)
        run_program("initdb", "--auth=trust", "--username=curator", "--encoding=UTF8", "--no-sync")
        run_program(
            "pg_ctl", "start", "--wait", "-l", f"{directory}/log", "-o", f"-h 127.0.0.1 -p {port} -k {directory} -F"
        )
        yield f"postgresql+psycopg://curator@127.0.0.1:{port}"
        run_program("pg_ctl", "stop", "--mode=immediate")


@pytest.fixture(params=["sqlite", "postgresql"])
def database_url(request):
    """The `store.url` of an empty database."""
    if request.param == "sqlite":
        return ""
    server, name = request.getfixturevalue("postgres_url"), f"test_{uuid.uuid4().hex}"
    with create_engine(f"{server}/postgres", isolation_level="AUTOCOMMIT").connect() as connection:
        connection.execute(text(f"CREATE DATABASE {name}"))
    return f"{server}/{name}"


@pytest.fixture
def populated_workspace(database_url, tmp_path, template, corpus, truth):
    """A workspace with rows in every table."""
    workspace = Workspace.init(
        tmp_path / "workspace", "probe-offline", store={"url": database_url}, probe=template.config.probe.model_dump()
    )
    shutil.copytree(template.root / "cache", workspace.root / "cache")
    workspace.add(corpus / "train.csv", "train")
    workspace.add(corpus / "pool")
    workspace.import_model(template.root / "models" / "first.safetensors")
    workspace.select(10, known=2, heatmaps=False)
    submit_labels(workspace, truth)
    workspace.retrain(adopt=True)
    with workspace._context.db.write() as tx:
        tx.execute(schema.pinned_consensus.insert().values(content="unused", bonafide_probability=0.9))
        tx.execute(schema.tombstones.insert().values(digest_hash="unused"))
        tx.execute(schema.derived_files.insert().values(path="unused", content="unused"))
    return workspace


def dump_tables(workspace):
    with workspace._context.db.read() as tx:
        return {name: sorted(map(repr, tx.execute(table.select()))) for name, table in schema.metadata.tables.items()}


def insert_row(tx, table, **values):
    """Insert `values`, with placeholders in the other required columns ({} for JSON)."""
    by_type = {str: "", int: 1, float: 0.0, bool: False, datetime: datetime(2024, 1, 1)}
    placeholders = {column.name: by_type.get(column.type.python_type, {}) for column in table.c if not column.nullable}
    tx.execute(table.insert().values(placeholders | values))


def upgrade_to_a_later_format(workspace, tmp_path, last_step="pass"):
    scripts = shutil.copytree(Path(__file__).parents[2] / "migrations", tmp_path / "later")
    (scripts / "versions" / "next.py").write_text(NEXT_MIGRATION.format(head=schema.REVISION, last_step=last_step))
    migrate.upgrade_database(workspace._context.db, scripts)


def test_migrations_build_the_schema_that_the_code_uses(populated_workspace):
    assert populated_workspace._context.db.get_revision() == schema.REVISION
    with populated_workspace._context.db.read() as tx:
        assert compare_metadata(MigrationContext.configure(tx), schema.metadata) == []


def test_the_loop_runs_on_each_database(populated_workspace, corpus, tmp_path):
    assert (populated_workspace.root / "curator.db").exists() != bool(populated_workspace.config.store.url)
    assert populated_workspace.add(corpus / "pool").already_present == 100
    assert populated_workspace.select(5, heatmaps=False).model == "probe-10"
    assert populated_workspace.close_round().freed == 5
    populated_workspace.forget(
        next(entry.trial for entry in populated_workspace.queue(1) if entry.kind == "pick"), confirm=True
    )
    assert populated_workspace.export(tmp_path / "out.csv").rows == 9
    assert [info.trials for info in populated_workspace.status().sets] == [48, 99]
    assert populated_workspace.remove_set("pool", confirm=True).labels_out == 9
    populated_workspace.add(corpus / "pool")
    assert populated_workspace.export(tmp_path / "out.csv").rows == 9
    assert all(finding.severity == "warning" for finding in populated_workspace.check())


def test_a_migration_keeps_every_row_and_backs_up_sqlite_first(populated_workspace, tmp_path):
    before = dump_tables(populated_workspace)
    assert all(before.values())
    upgrade_to_a_later_format(populated_workspace, tmp_path)
    assert (populated_workspace._context.db.get_revision(), dump_tables(populated_workspace)) == ("next", before)
    if not populated_workspace.config.store.url:
        with closing(sqlite3.connect(populated_workspace.root / f"curator.db.{schema.REVISION}.backup")) as backup:
            assert backup.execute("SELECT * FROM alembic_version").fetchall() == [(schema.REVISION,)]
            assert backup.execute("SELECT count(*) FROM annotations").fetchone() == (12,)


def test_migration_0003_pins_inherited_probabilities_unless_they_are_stale(database_url, tmp_path):
    history = [  # (origin, content key, annotator, verdict, inherited)
        ("1", "untouched", "a", "spoof", 0.1),
        ("2", "annotated again", "a", "spoof", 0.2),
        ("3", "voter remeasured", "b", "spoof", 0.3),
        ("4", "edited to unsure", "b", "spoof", 0.5),
        ("4", "edited to unsure", "b", "unsure", 0.5),
        ("5", "annotated again", "a", "bonafide", None),
        ("6", "gold", "b", "spoof", None),
    ]
    db, config, old_schema = database.Database(tmp_path, database_url), migrate.build_alembic_config(), MetaData()
    with db.write() as tx:
        config.attributes["connection"] = tx
        command.upgrade(config, "0002")
        old_schema.reflect(tx)
        insert_row(tx, old_schema.tables["sets"], id=1)
        insert_row(tx, old_schema.tables["models"])
        insert_row(tx, old_schema.tables["rounds"], number=1)
        insert_row(tx, old_schema.tables["trials"], id=1, content="gold", label="spoof")
        insert_row(tx, old_schema.tables["items"], content="gold", kind="known")
        for index, row in enumerate(history):
            values = dict(zip(("origin", "content", "annotator", "verdict", "inherited"), row, strict=True))
            insert_row(tx, old_schema.tables["annotations"], id=index, **values)
    migrate.upgrade_database(db)
    with db.read() as tx:
        inherited = {"untouched": 0.1, "edited to unsure": 0.5}
        computed_by_0002 = {"annotated again": 0.75, "voter remeasured": 5 / 21}
        assert annotations.read_pinned_consensus(tx) == pytest.approx(inherited | computed_by_0002)
        migrated = [(row.origin, row.content_key, row.annotator, row.verdict) for row in annotations.read_history(tx)]
        assert migrated == [row[:4] for row in history]
        assert compare_metadata(MigrationContext.configure(tx), schema.metadata) == []


def test_a_failed_migration_changes_nothing(populated_workspace, tmp_path):
    with pytest.raises(ZeroDivisionError):
        upgrade_to_a_later_format(populated_workspace, tmp_path, "1 / 0")
    with Workspace(populated_workspace.root)._context.db.read() as tx:
        assert "note" not in [column["name"] for column in inspect(tx).get_columns("annotations")]


def test_a_workspace_from_a_newer_version_is_refused_untouched(populated_workspace, tmp_path):
    upgrade_to_a_later_format(populated_workspace, tmp_path)
    files = {path: path.read_bytes() for path in populated_workspace.root.glob("curator.*")}
    with pytest.raises(CuratorError, match="newer curator"):
        Workspace(populated_workspace.root)
    assert {path: path.read_bytes() for path in populated_workspace.root.glob("curator.*")} == files


def test_write_transactions_are_serialized(populated_workspace):
    def increment_count(_):
        with populated_workspace._context.db.write() as tx:
            database.set_fact(tx, "count", (database.get_fact(tx, "count") or 0) + 1)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(increment_count, range(20)))
    with populated_workspace._context.db.read() as tx:
        assert database.get_fact(tx, "count") == 20


def create_database_at_revision(root, revision):
    db, config = database.Database(root), migrate.build_alembic_config()
    with db.write() as tx:
        config.attributes["connection"] = tx
        command.upgrade(config, revision)
    return db


def test_an_upgrade_that_waited_for_another_keeps_the_first_backup(tmp_path, monkeypatch):
    db = create_database_at_revision(tmp_path, "0002")
    write = db.write

    def upgrade_elsewhere_then_write():
        migrate.upgrade_database(database.Database(tmp_path))
        backup_stats.append((tmp_path / "curator.db.0002.backup").stat())
        return write()

    backup_stats = []
    monkeypatch.setattr(db, "write", upgrade_elsewhere_then_write)
    migrate.upgrade_database(db)
    (path,) = tmp_path.glob("*.backup")
    assert path.stat().st_ino == backup_stats[0].st_ino
    with closing(sqlite3.connect(path)) as backup:
        assert backup.execute("SELECT * FROM alembic_version").fetchall() == [("0002",)]


def set_store_url(workspace, url):
    config = workspace.config.with_overrides(store={"url": url})
    (workspace.root / "curator.toml").write_text(config.to_toml())


@pytest.mark.parametrize("database_url", ["postgresql"], indirect=True)
def test_setting_store_url_transfers_every_row(workspace, database_url, truth, corpus, tmp_path):
    workspace.select(3, heatmaps=False)
    submit_labels(workspace, truth)
    expected = dump_tables(workspace)
    set_store_url(workspace, database_url)
    transferred = Workspace(workspace.root)
    assert dump_tables(transferred) == expected
    assert [path.name for path in workspace.root.glob("curator.db*")] == ["curator.db.transferred.backup"]
    assert transferred.add(corpus / "dev.csv", "test").added == 40  # the id sequences continue
    for url, message in (("", "set store.url as before"), (f"sqlite:///{tmp_path}/other.db", "is empty")):
        set_store_url(workspace, url)
        with pytest.raises(CuratorError, match=message):
            Workspace(workspace.root)


@pytest.mark.parametrize("database_url", ["postgresql"], indirect=True)
def test_forget_leaves_no_dead_rows_in_postgresql(database_url, tmp_path):
    workspace = Workspace.init(tmp_path / "workspace", "probe-offline", store={"url": database_url})
    write_clips(tmp_path / "in", ["erased-caller.wav", "retained-caller.wav"])
    workspace.add(tmp_path / "in")
    workspace.forget("erased-caller", confirm=True)
    with workspace._context.db.write() as tx:
        tx.exec_driver_sql("CHECKPOINT")
        pages = tx.scalar(text("SELECT pg_read_binary_file(pg_relation_filepath('trials'))"))
    assert (b"erased-caller" in pages, b"retained-caller" in pages) == (False, True)


def test_an_output_cannot_replace_a_stored_or_imported_file(workspace, truth, tmp_path):
    submit_labels(workspace, truth, list(truth)[:2])
    (audio_path,), manifest = write_clips(tmp_path, ["new.wav"]), tmp_path / "manifest.csv"
    manifest.write_text("path\nnew.wav\n")
    workspace.add(manifest)
    (tmp_path / "link.csv").symlink_to(workspace.root / "answers.csv")
    moved = Workspace(shutil.copytree(workspace.root, tmp_path / "moved"))
    stored = [workspace.root / name for name in ("answers.csv", "curator.db", "models/first.safetensors")]
    for path in (*stored, tmp_path / "link.csv", manifest, audio_path):
        with pytest.raises(CuratorError, match="Cannot write"):
            workspace._context.check_overwrite(path)
    with pytest.raises(CuratorError, match="imported rows"):
        moved.score(output=moved.root / "answers.csv")
    for _ in range(2):
        workspace.score(output=workspace.root / "scores.csv")


def test_a_missing_database_is_not_silently_replaced(workspace):
    (workspace.root / "curator.db").unlink()
    with pytest.raises(CuratorError, match="is missing"):
        Workspace(workspace.root)


def test_arrays_are_found_by_key_across_shards_and_can_be_erased(tmp_path):
    cache = ArrayCache(tmp_path)
    cache.append_shard(to_key_array("cb"), {"x": np.array([[3.0], [2.0]])})
    cache.append_shard(to_key_array("a"), {"x": np.array([[1.0]])})
    cache.reload()
    assert cache.read_rows("x", cache.locate_keys(to_key_array("abca"))).ravel().tolist() == [1, 2, 3, 1]
    cache.erase_rows(to_key_array("b"))
    assert cache.locate_keys(to_key_array("b")).tolist() == [-1]
    assert cache.read_rows("x", cache.locate_keys(to_key_array("ca"))).ravel().tolist() == [3, 1]
