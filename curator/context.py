"""A workspace's directory, config and database, as passed to each package's entry points."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock, Timeout

from curator import config as configs
from curator import store
from curator.config import Config
from curator.errors import CuratorError
from curator.files import PARTIAL_PREFIX, write_file
from curator.progress import log_info
from curator.store import files
from curator.store.catalog import TrialCatalog
from curator.store.database import FILE_NAME as DATABASE_FILE_NAME
from curator.store.database import Database, get_fact
from curator.store.schema import REVISION

T = TypeVar("T")
_RESERVED_DIRECTORIES = ("cache", "heatmaps", "studio")


@dataclass(frozen=True)
class Context:
    root: Path
    config: Config
    db: Database
    catalog: TrialCatalog
    temporary_cache_directory: Path | None = None
    """Set by `use_temporary_cache`."""
    temporary_fingerprints: set[str] = field(default_factory=set)
    """The fingerprints of the models whose caches go to that directory."""
    memo: dict[str, tuple[object, Any]] = field(default_factory=dict, repr=False)
    """The (inputs, value) pairs of `get_or_compute`, by name."""

    @classmethod
    def create(cls, root: Path, config: Config) -> "Context":
        root = root.expanduser().resolve()
        if (root / configs.FILE_NAME).exists():
            raise CuratorError(f"{root} is already a workspace. Run `curator status` there.")
        root.mkdir(parents=True, exist_ok=True)
        db = Database(root, config.store.url)
        store.migrate.upgrade_database(db)
        write_file(root / configs.FILE_NAME, config.to_toml())  # last, since this file marks a workspace
        return cls(root, config, db, TrialCatalog(root))

    @classmethod
    def find(cls, start: Path) -> "Context":
        """Open the workspace in `start` or its nearest ancestor, and migrate its database if needed."""
        start = start.expanduser().resolve()
        if not start.is_dir():
            raise CuratorError(f"{start} is not a directory.")
        root = next((path for path in (start, *start.parents) if (path / configs.FILE_NAME).is_file()), None)
        if root is None:
            raise CuratorError(f"No workspace in {start} or above it. Run `curator init DIR`, or use `curator -C DIR`.")
        config = configs.load_config(root / configs.FILE_NAME)
        context = cls(root, config, Database(root, config.store.url), TrialCatalog(root))
        context._prepare_database()
        return context

    def _prepare_database(self) -> None:
        """Migrate the database, and follow a change of `store.url` without leaving rows behind."""
        db, default_file = self.db, self.root / DATABASE_FILE_NAME
        if db.file and not db.file.exists():
            raise CuratorError(f"{db.file} is missing, and holds the labels. Restore it, or set store.url as before.")
        if default_file.exists() and Path(db.engine.url.database or "").resolve() != default_file.resolve():
            with self.lock_job("transferring the database"):
                if default_file.exists():
                    store.transfer.transfer_rows(self.root, db)
        revision = db.get_revision()
        if revision is None and not db.file:
            raise CuratorError(
                "The database at store.url is empty, so this workspace's rows are in another. "
                "Set store.url as before, or restore a dump into this database."
            )
        if revision != REVISION:
            store.migrate.upgrade_database(db)

    @property
    def workspace_key(self) -> str:
        with self.db.read() as tx:
            return str(get_fact(tx, "key"))

    def with_settings(self, **settings: dict[str, Any]) -> "Context":
        """Return a copy with `settings` overridden, by config section. A value of None overrides nothing."""
        return replace(self, config=self.config.with_overrides("the options", **settings))

    def get_or_compute(self, name: str, inputs: object, compute: Callable[[], T]) -> T:
        """Memoize one value per `name`, and recompute it when `inputs` changes."""
        if name not in self.memo or self.memo[name][0] != inputs:
            self.memo.pop(name, None)
            self.memo[name] = inputs, compute()
        return self.memo[name][1]

    @contextmanager
    def use_temporary_cache(self, *fingerprints: str) -> Iterator["Context"]:
        """Yield a copy in which the caches of `fingerprints`, and of any added later, are deleted on exit."""
        (self.root / "cache").mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=PARTIAL_PREFIX, dir=self.root / "cache") as directory:
            yield replace(self, temporary_cache_directory=Path(directory), temporary_fingerprints=set(fingerprints))

    def check_overwrite(self, output: Path | None) -> None:
        """Raise if writing `output` would replace a file that the workspace stores or has imported."""
        if output is None:
            return
        target = output.resolve()
        reserved = [self.root / name for name in _RESERVED_DIRECTORIES]
        is_stored = target.parent == self.root and target.name.startswith((configs.FILE_NAME, DATABASE_FILE_NAME))
        is_model = target.suffix == ".safetensors" and target.parent == (self.root / "models").resolve()
        if is_stored or is_model or any(target.is_relative_to(path.resolve()) for path in reserved):
            raise CuratorError(f"Cannot write {output}: the workspace stores its own files there. Choose another path.")
        if not target.is_file():
            return
        with self.db.read() as tx:
            is_table = any(path.exists() and path.samefile(target) for path in files.list_input_tables(tx, self.root))
            if is_table or files.is_registered_audio(tx, self.root, output):
                raise CuratorError(
                    f"Cannot write {output}: the workspace imported {'rows' if is_table else 'audio'} from that file. "
                    "Choose another path, or move the file first."
                )

    def get_model_path(self, name: str) -> Path:
        return self.root / "models" / f"{name}.safetensors"

    def get_cache_directory(self, fingerprint: str) -> Path:
        if self.temporary_cache_directory and fingerprint in self.temporary_fingerprints:
            return self.temporary_cache_directory / fingerprint
        return self.root / "cache" / fingerprint

    def get_heatmap_path(self, model: str, content_key: str) -> Path:
        return self.root / "heatmaps" / model / f"{content_key}.png"

    @contextmanager
    def lock_job(self, job: str, *, wait: bool = True) -> Iterator[None]:
        """Hold the inter-process lock for `job`. The operating system releases it if the process is killed."""
        lock = FileLock(self.root / ".locks" / job)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            if not wait:
                raise CuratorError(f"Another curator is already {job} in this workspace.") from None
            log_info(f"Waiting for another curator, which is {job}.")
            lock.acquire()
        try:
            yield
        finally:
            lock.release()
