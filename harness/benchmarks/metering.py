"""Times a command in a way that a busy host hardly changes: what its processes compute, and how long they all sleep.

With one job, the sum is about what a quiet host's clock would show. As a program, this times its arguments.
"""

import ctypes
import os
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

PR_SET_CHILD_SUBREAPER = 36
PERIOD = 0.02


class Cost(NamedTuple):
    cpu: float
    idle: float
    wall: float
    status: int

    @property
    def seconds(self) -> float:
        return self.cpu + self.idle

    def __str__(self) -> str:
        return f"{self.seconds:.1f} s ({self.cpu:.1f} of CPU and {self.idle:.1f} idle; {self.wall:.1f} by the clock)"


def _states(pid: int | str) -> Iterator[str]:
    """Of each thread of a process and its descendants."""
    with suppress(OSError):
        for thread in Path(f"/proc/{pid}/task").iterdir():
            yield (thread / "stat").read_text().rpartition(") ")[2][:1]
            for child in (thread / "children").read_text().split():
                yield from _states(child)


def metered(
    command: Sequence[str | Path], *, env: Mapping[str, str] | None = None, cwd: Path | None = None, quiet: bool = True
) -> Cost:
    """The caller must have no other children. Forks of QEMU outlive it, so this process adopts them."""
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    before, started, idle, output = sum(os.times()[2:4]), time.monotonic(), 0.0, subprocess.DEVNULL if quiet else None
    with subprocess.Popen(command, env=env, cwd=cwd, stdout=output, stderr=output) as process:
        looked = started
        while process.poll() is None:
            time.sleep(PERIOD)
            now, asleep = time.monotonic(), "R" not in _states(process.pid)
            idle, looked = idle + (min(now - looked, 2 * PERIOD) if asleep else 0), now
    wall = time.monotonic() - started
    with suppress(ChildProcessError):
        while True:
            os.wait()
    return Cost(sum(os.times()[2:4]) - before, idle, wall, process.returncode)


if __name__ == "__main__":
    print(cost := metered(sys.argv[1:], quiet=False))
    sys.exit(cost.status)
