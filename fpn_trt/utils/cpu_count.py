"""The number of CPU cores that this process may use."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath


def count_usable_cores(root: Path = Path("/")) -> int:
    """Return the cores in this process's affinity mask, or its cgroups' CPU quota if that is lower.

    A container that is limited to four cores usually sees all of the machine's. `root` contains `proc` and `sys`.
    """
    affinity_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([affinity_count, *map(math.ceil, _read_cpu_quotas(root))])


def _read_cpu_quotas(root: Path) -> Iterator[float]:
    """Yield the quota, in cores, of each of this process's cgroups and their ancestors that has one."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controllers and "cpu" not in controllers.split(","):
                continue
            # Version 2 of cgroups has one hierarchy, which names no controllers.
            mount = root / "sys/fs/cgroup" / ("cpu" if controllers else "")
            file_names = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
            group_path = PurePosixPath(group.lstrip("/"))
            for directory in group_path, *group_path.parents:
                with suppress(OSError):
                    quota, period = " ".join((mount / directory / name).read_text() for name in file_names).split()
                    if quota.isdecimal():  # No limit is "max" in version 2, and -1 in version 1.
                        yield int(quota) / int(period)
