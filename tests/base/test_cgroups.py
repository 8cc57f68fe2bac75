import pytest

from nbsafeloader.base.system import linux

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
    "slice that only slows": (
        "0::/user.slice",
        {
            "user.slice/memory.max": "max",
            "user.slice/memory.high": "900",
            "user.slice/memory.stat": STAT_2,
        },
        [580],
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


QUOTAS = {
    "container": ("0::/", {"cpu.max": "150000 100000\n"}, [2]),
    "Slurm job": (
        "0::/slurm/job_7/step_0",
        {"slurm/job_7/cpu.max": "400000 100000", "slurm/job_7/step_0/cpu.max": "max 100000"},
        [4],
    ),
    "version 1": (
        "4:memory:/a\n3:cpu,cpuacct:/a\n2:cpuset:/a",
        {
            "cpu,cpuacct/a/cpu.cfs_quota_us": "50000\n",
            "cpu,cpuacct/a/cpu.cfs_period_us": "100000\n",
            "cpu,cpuacct/cpu.cfs_quota_us": "-1\n",
            "cpu,cpuacct/cpu.cfs_period_us": "100000\n",
        },
        [1],
    ),
}


@pytest.fixture
def build(tmp_path, monkeypatch):
    def build(membership, files):
        for name, text in (files | ({"self": membership} if membership else {})).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    monkeypatch.setattr(linux, "_CGROUP_MEMBERSHIP", tmp_path / "self")
    monkeypatch.setattr(linux, "_CGROUP_MOUNT", tmp_path)
    return build


@pytest.mark.parametrize("membership, files, expected", MACHINES.values(), ids=MACHINES)
def test_the_free_bytes_under_each_limit(build, membership, files, expected):
    build(membership, files)
    assert [*linux._cgroup_free_bytes()] == expected


@pytest.mark.parametrize("membership, files, expected", QUOTAS.values(), ids=QUOTAS)
def test_the_cores_of_each_quota(build, membership, files, expected):
    build(membership, files)
    assert [*linux._cgroup_core_quotas()] == expected
