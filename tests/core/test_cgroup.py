"""On files laid out as the kernel lays them out."""

import pytest

from perfkit.core import cgroup

GB = 10**9
V1_UNLIMITED = 9223372036854771712


@pytest.fixture
def system(tmp_path):
    def make(groups, mounts, files):
        rows = [f"20 1 0:20 / {tmp_path} rw shared:1 - ext4 /dev/vda rw"]
        rows += [
            f"3{n} 20 0:3{n} {root} {tmp_path / at} rw,relatime - {kind} cgroup {options}"
            for n, (root, at, kind, options) in enumerate(mounts)
        ]
        for name, text in {"cgroup": groups, "mountinfo": "\n".join(rows), **files}.items():
            path = tmp_path / ("sys" if "." in name else "") / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{text}\n")
        return tmp_path

    return make


V2 = [("/", "sys", "cgroup2", "rw")]


def test_version_2_takes_the_tightest_limit_of_the_groups_above(system):
    proc = system(
        "0::/job/step",
        V2,
        {
            "job/step/cpu.max": "max 100000",
            "job/step/memory.max": 64 * GB,
            "job/step/memory.current": 3 * GB,
            "job/cpu.max": "850000 100000",
            "job/cpu.stat": "usage_usec 9000000\nnr_throttled 4\nthrottled_usec 2500000",
            "job/memory.max": 16 * GB,
            "job/memory.current": 15 * GB,
            "job/memory.stat": f"anon {4 * GB}\nactive_file {GB}\ninactive_file {9 * GB}",
        },
    )
    assert cgroup.cpu(proc) == cgroup.Cpu(8.5, used_s=9.0, throttled_s=2.5)
    assert cgroup.memory(proc) == cgroup.Memory(16 * GB, used_bytes=5 * GB)


def test_version_1_in_a_container_that_sees_its_own_group_as_the_top(system):
    proc = system(
        "5:cpuset:/docker/ab\n4:memory:/docker/ab\n2:cpu,cpuacct:/docker/ab\n0::/",
        [
            ("/", "sys/unified", "cgroup2", "rw"),
            ("/docker/ab", "sys/cpuset", "cgroup", "rw,cpuset"),
            ("/docker/ab", "sys/cpu,cpuacct", "cgroup", "rw,cpu,cpuacct"),
            ("/docker/ab", "sys/memory", "cgroup", "rw,memory"),
        ],
        {
            "cpu,cpuacct/cpu.cfs_quota_us": 200000,
            "cpu,cpuacct/cpu.cfs_period_us": 100000,
            "cpu,cpuacct/cpu.stat": "nr_periods 9\nthrottled_time 1500000000",
            "cpu,cpuacct/cpuacct.usage": 7 * GB,
            "memory/memory.limit_in_bytes": 8 * GB,
            "memory/memory.usage_in_bytes": 6 * GB,
            "memory/memory.stat": f"inactive_file 5\ntotal_inactive_file {2 * GB}",
        },
    )
    assert cgroup.cpu(proc) == cgroup.Cpu(2, used_s=7.0, throttled_s=1.5)
    assert cgroup.memory(proc) == cgroup.Memory(8 * GB, used_bytes=4 * GB)


@pytest.mark.parametrize(
    ("groups", "mounts", "files"),
    [
        ("0::/", V2, {"cpu.max": "max 100000", "memory.max": "max", "memory.current": 5}),
        (
            "1:cpu,memory:/",
            [("/", "sys", "cgroup", "rw,cpu,memory")],
            {
                "cpu.cfs_quota_us": -1,
                "cpu.cfs_period_us": 100000,
                "memory.limit_in_bytes": V1_UNLIMITED,
                "memory.usage_in_bytes": 5,
            },
        ),
        ("0::/not/mounted", [], {}),
    ],
)
def test_no_limit_is_none(system, groups, mounts, files):
    proc = system(groups, mounts, files)
    assert (cgroup.cpu(proc), cgroup.memory(proc)) == (None, None)


def test_a_system_without_cgroups_has_no_limits(tmp_path):
    assert (cgroup.cpu(tmp_path), cgroup.memory(tmp_path)) == (None, None)
