"""The count of usable cores under an affinity mask and cgroup quotas."""

import os

import pytest

from fpn_trt.utils.cpu_count import count_usable_cores

VERSION_1_GROUPS = "5:cpuset:/other\n4:cpu,cpuacct:/docker/1"


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        pytest.param(None, {}, 8, id="no cgroups"),
        pytest.param("0::/", {"cpu.max": "max 100000"}, 8, id="no quota"),
        pytest.param("0::/", {"cpu.max": "1600000 100000"}, 8, id="quota above affinity"),
        pytest.param("0::/", {"cpu.max": "50000 100000"}, 1, id="fraction of a core"),
        pytest.param("0::/a/b", {"a/b/cpu.max": "600000 100000", "a/cpu.max": "400000 100000"}, 4, id="ancestor"),
        pytest.param(VERSION_1_GROUPS, {"cpu/cpu.cfs_quota_us": "250", "cpu/cpu.cfs_period_us": "100"}, 3, id="v1"),
        pytest.param(VERSION_1_GROUPS, {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, 8, id="v1 max"),
    ],
)
def test_core_count_is_the_lower_of_affinity_and_quota(groups, files, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    contents = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (contents | ({"proc/self/cgroup": groups} if groups else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert count_usable_cores(tmp_path) == expected
