"""Holds a first `make run` against the release's. Exits 1 if it takes longer.

Both run at once, each on half of the cores, so that a host's slow spells hit them alike. What is committed is measured.
"""

import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from waits import RELEASE

from dmagate.host import paths
from dmagate.results import store


def cold_run(folder: Path, commit: str, cpus: list[int]) -> float:
    """Seconds from a fresh clone with empty caches to the report."""
    tree = folder / "tree"
    subprocess.run(["git", "clone", "--quiet", paths.ROOT, tree], check=True)
    subprocess.run(["git", "checkout", "--quiet", commit], cwd=tree, check=True)
    caches = {name: str(folder / name) for name in ("DMAGATE_CACHE", "CCACHE_DIR", "PIP_CACHE_DIR")}
    command, started = ["taskset", "--cpu-list", ",".join(map(str, cpus)), "make", "run"], time.monotonic()
    # A whole run counts whatever its gate says: on one core, the release can miss a witness.
    subprocess.run(command, cwd=tree, env=os.environ | caches, stdout=subprocess.DEVNULL, check=False)
    seconds, found = time.monotonic() - started, store.load(tree / "dmagate-out")
    if not found.complete:
        sys.exit(f"the run of {commit} did not end")
    return seconds


def main(folder: Path) -> bool:
    cpus = sorted(os.sched_getaffinity(0))
    if not (half := len(cpus) // 2):
        sys.exit("this needs two cores")
    with ThreadPoolExecutor(2) as pool:
        runs = pool.map(cold_run, (folder / "old", folder / "new"), (RELEASE, "HEAD"), (cpus[:half], cpus[-half:]))
    old_time, new_time = runs
    print(f"cold make run: {new_time:.0f} s, and the release's {old_time:.0f} s: {new_time / old_time:.2f} (target: 1)")
    return new_time <= old_time


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        sys.exit(not main(Path(temporary)))
