"""The limits that a container or a service manager has set on this process, in either version of cgroups."""

import math
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

MEMBERSHIP = Path("/proc/self/cgroup")
MOUNT = Path("/sys/fs/cgroup")


def _groups(controller: str) -> Iterator[Path]:
    """Ours and those above it. In a container, ours is mounted as the top one."""
    for line in MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.exists() else ():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            top, group = MOUNT / controller if controllers else MOUNT, PurePosixPath(name.lstrip("/"))
            yield from (top / each for each in (group, *group.parents))


def _numbers(group: Path, *names: str) -> list[int]:
    """`max` and -1, which stand for no limit, are left out."""
    words = (word for name in names if (group / name).is_file() for word in (group / name).read_text().split())
    return [int(word) for word in words if word.isdecimal()]


def cpus() -> float:
    found = (_numbers(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us") for group in _groups("cpu"))
    return min((pair[0] / pair[1] for pair in found if len(pair) == 2), default=math.inf)


def memory() -> float:
    names = ("memory.max", "memory.high", "memory.limit_in_bytes")
    return min((limit for group in _groups("memory") for limit in _numbers(group, *names)), default=math.inf)
