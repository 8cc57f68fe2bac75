import pytest

from nbsafeloader.base.system import cgroups

STAT_2 = "anon 300\nfile 5000\nshmem 20\n"
STAT_1 = "rss 1\nshmem 1\ntotal_cache 5000\ntotal_rss 300\ntotal_shmem 20\n"
MACHINES = {
    "container": ("0::/", {"memory.max": "1000", "memory.stat": STAT_2}, [680]),
    "slice": (
        "0::/user.slice/me.scope",
        {
            "user.slice/memory.max": "1000",
            "user.slice/memory.stat": STAT_2,
            "user.slice/me.scope/memory.max": "max",
        },
        [680],
    ),
    "container of version 1": (
        "5:cpu:/docker/abc\n4:memory:/docker/abc\n0::/",
        {"memory/memory.limit_in_bytes": "1000", "memory/memory.stat": STAT_1},
        [680],
    ),
    "no limit in version 1": (
        "4:memory:/",
        {"memory/memory.limit_in_bytes": "9223372036854771712", "memory/memory.stat": STAT_1},
        [],
    ),
    "no groups": (None, {}, []),
}


@pytest.mark.parametrize("machine", MACHINES)
def test_the_room_under_each_limit(tmp_path, machine):
    membership, files, expected = MACHINES[machine]
    for name, text in (files | ({"self": membership} if membership else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert [*cgroups.rooms(tmp_path / "self", tmp_path)] == expected
