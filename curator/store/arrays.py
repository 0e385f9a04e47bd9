"""Per-trial arrays (logits, embeddings, features), cached in memory-mapped shards.

A shard is a directory of `.npy` files. It is written atomically, and modified only to erase rows.
"""

import os
import shutil
import time
import uuid
from collections.abc import Iterable, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from curator.errors import CuratorError
from curator.files import PARTIAL_PREFIX, write_atomically
from curator.types import Floats, Ints, Keys

_KEYS_ARRAY = "keys"
_ERASED_KEY = b"erased"
_MAX_MEMOIZED_SHARDS = 512  # whose keys stay in memory; at most 64 MB


def to_key_array(content_keys: Iterable[str]) -> Keys:
    return np.array(list(content_keys), "S32")


def find_keys(sorted_keys: Keys, keys: Keys) -> Ints:
    """Return each key's index in `sorted_keys`, or -1."""
    if not len(sorted_keys):
        return np.full(len(keys), -1)
    indices = np.searchsorted(sorted_keys, keys).clip(max=len(sorted_keys) - 1)
    return np.where(sorted_keys[indices] == keys, indices, -1)


@lru_cache(_MAX_MEMOIZED_SHARDS)
def _read_keys(path: str, _modified_time: int) -> Keys:
    """A round opens each cache dozens of times. Erasing rows changes `_modified_time`."""
    return np.load(path)


def _load_array(shard: Path, name: str) -> NDArray[Any]:
    """Keys are read whole, which is about twice as fast as memory-mapping them. Other arrays are mapped."""
    path = f"{shard}/{name}.npy"
    try:
        return _read_keys(path, os.stat(path).st_mtime_ns) if name == _KEYS_ARRAY else np.load(path, mmap_mode="r")
    except (OSError, ValueError, EOFError) as error:
        raise CuratorError(f"The cache file {path} is damaged. Delete its directory; it will be recomputed.") from error


class ArrayCache:
    """The outputs of one extractor or model, by content key."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.reload()

    def reload(self) -> None:
        self._shards = sorted(self.directory.glob("[0-9]*-*/"), key=str)
        keys = [_load_array(shard, _KEYS_ARRAY) for shard in self._shards]
        self._starts = np.cumsum([0, *map(len, keys)])
        all_keys = np.concatenate([to_key_array([]), *keys])
        order = np.argsort(all_keys, kind="stable")
        self._sorted_keys, self._order = all_keys[order], np.append(order, -1)  # index -1 maps to -1

    def locate_keys(self, keys: Keys) -> Ints:
        """Return each key's position in the cache, or -1."""
        return self._order[find_keys(self._sorted_keys, keys)]

    def append_shard(self, keys: Keys, arrays: Mapping[str, NDArray[Any]]) -> None:
        """Write a shard. It becomes visible after the next `reload`."""
        with write_atomically(self.directory / f"{time.time_ns()}-{uuid.uuid4().hex[:8]}") as shard:
            shard.mkdir()
            for name, array in {_KEYS_ARRAY: keys, **arrays}.items():
                np.save(shard / f"{name}.npy", array)

    def list_array_names(self) -> list[str]:
        return sorted(path.stem for shard in self._shards[:1] for path in shard.iterdir() if path.stem != _KEYS_ARRAY)

    def get_row_shape(self, name: str) -> tuple[int, ...]:
        return _load_array(self._shards[0], name).shape[1:]

    def read_rows(self, name: str, positions: Ints, *, as_stored: bool = False) -> NDArray[Any]:
        """Return the rows of array `name` at `positions`, as float32 unless `as_stored`."""
        first = _load_array(self._shards[0], name)
        rows = np.empty((len(positions), *first.shape[1:]), first.dtype if as_stored else np.float32)
        order = np.argsort(positions, kind="stable")
        boundaries = np.searchsorted(positions[order], self._starts)
        for index in np.flatnonzero(np.diff(boundaries)):
            targets = order[boundaries[index] : boundaries[index + 1]]
            rows[targets] = _load_array(self._shards[index], name)[positions[targets] - self._starts[index]]
        return rows

    def verify_shards(self) -> None:
        for shard in self._shards:
            if len({len(_load_array(shard, name)) for name in (_KEYS_ARRAY, *self.list_array_names())}) > 1:
                raise CuratorError(f"The arrays in {shard} differ in length.")

    def erase_rows(self, keys: Keys) -> None:
        """Zero the rows of `keys` in place, so that concurrent readers of other rows are unaffected."""
        for shard in self._shards:
            shard_keys = _load_array(shard, _KEYS_ARRAY)
            # Previously erased rows are zeroed again, in case that run was interrupted.
            rows = np.flatnonzero(np.isin(shard_keys, keys) | (shard_keys == _ERASED_KEY))
            for name in (_KEYS_ARRAY, *self.list_array_names()) if len(rows) else ():
                array = np.load(shard / f"{name}.npy", mmap_mode="r+")
                array[rows] = _ERASED_KEY if name == _KEYS_ARRAY else 0
                array.flush()
        for partial_shard in self.directory.glob(f"{PARTIAL_PREFIX}*"):
            shutil.rmtree(partial_shard)
        _read_keys.cache_clear()
        self.reload()


class CachedRows:
    """An (n, d) array whose rows are read from disk on indexing."""

    def __init__(self, cache: ArrayCache, name: str, positions: Ints) -> None:
        self._cache, self._name, self._positions = cache, name, positions
        self.shape = (len(positions), *cache.get_row_shape(name))

    def __len__(self) -> int:
        return len(self._positions)

    def __getitem__(self, rows: Ints | slice) -> Floats:
        return self._cache.read_rows(self._name, self._positions[rows])
