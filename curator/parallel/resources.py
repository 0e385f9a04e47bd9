"""The cores and memory that this process may use, within its container's limits."""

from pathlib import Path

import lazy_loader

loky, psutil = lazy_loader.load("loky"), lazy_loader.load("psutil")

_CGROUP_ROOT = Path("/sys/fs/cgroup")
# The limit file, usage file, statistics file and reclaimable-cache counter of cgroup v2, then of v1.
_MEMORY_FILES = (
    ("memory.max", "memory.current", "memory.stat", "inactive_file"),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", "memory/memory.stat", "total_inactive_file"),
)


def get_core_count() -> int:
    """Return the number of cores that the CPU affinity and the cgroup's CPU quota allow."""
    return loky.cpu_count()


def get_available_memory() -> int:
    """Return the bytes that can be allocated without swapping or exceeding the cgroup's limit."""
    available = psutil.virtual_memory().available
    for limit_file, usage_file, statistics_file, cache_counter in _MEMORY_FILES:
        if (_CGROUP_ROOT / limit_file).is_file() and (limit := _read_cgroup_file(limit_file)) != "max":
            counters = dict(line.split() for line in _read_cgroup_file(statistics_file).splitlines())
            working_set = int(_read_cgroup_file(usage_file)) - int(counters[cache_counter])
            return max(0, min(available, int(limit) - working_set))
    return available


def _read_cgroup_file(name: str) -> str:
    return (_CGROUP_ROOT / name).read_text().strip()
