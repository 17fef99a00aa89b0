import sys

import pytest

from cachecomp.machine import memory_room

NEW = {"memory.max": "5000", "memory.current": "3000", "memory.stat": "anon 900\nactive_file 1500\ninactive_file 500"}
OLD = {
    "memory.limit_in_bytes": "5000",
    "memory.usage_in_bytes": "3000",
    "memory.stat": "active_file 0\ntotal_active_file 1500\ntotal_inactive_file 500",
}


@pytest.mark.parametrize(
    ("groups", "folder", "files", "room"),
    [
        ("0::/job/step", "job/step", NEW, 4000),
        ("0::/job/step", "job", NEW, 4000),
        ("0::/job/step", "job/step", NEW | {"memory.max": "max"}, 10240),
        ("0::/", "", {"memory.max": "5000"}, 5000),
        ("4:memory:/docker/1f\n1:cpu:/\n0::/", "memory/docker/1f", OLD, 4000),
        ("4:memory:/docker/1f\n1:cpu:/\n0::/", "memory", OLD, 4000),
        ("4:memory:/", "memory", OLD | {"memory.limit_in_bytes": "9223372036854771712"}, 10240),
    ],
)
def test_the_tightest_limit_counts_and_the_page_cache_is_free(tmp_path, groups, folder, files, room):
    texts = {f"sys/fs/cgroup/{folder}/{name}": text for name, text in files.items()}
    texts |= {"proc/self/cgroup": groups, "proc/meminfo": "MemTotal:  99 kB\nMemAvailable:   10 kB\nHugePages_Free: 0"}
    for name, text in texts.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert memory_room(tmp_path) == room


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells")
def test_this_machine_has_some_room():
    assert 0 < memory_room() < 1 << 50
