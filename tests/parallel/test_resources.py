import psutil
import pytest

from curator.parallel import resources

CGROUP_V2 = {"memory.max": "1000", "memory.current": "700", "memory.stat": "anon 500\ninactive_file 200"}
CGROUP_V1 = {
    "memory/memory.limit_in_bytes": "1000",
    "memory/memory.usage_in_bytes": "700",
    "memory/memory.stat": "inactive_file 1\ntotal_inactive_file 200",
}


@pytest.mark.parametrize(
    ("files", "expected"), [(CGROUP_V2, 500), (CGROUP_V1, 500), (CGROUP_V2 | {"memory.max": "max"}, 9000), ({}, 9000)]
)
def test_available_memory_respects_the_cgroup_limit(tmp_path, monkeypatch, files, expected):
    (tmp_path / "memory").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(f"{text}\n")
    host_memory = psutil.virtual_memory()._replace(available=9000)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: host_memory)
    monkeypatch.setattr(resources, "_CGROUP_ROOT", tmp_path)
    assert resources.get_available_memory() == expected
