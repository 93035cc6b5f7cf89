"""Holds a first `make run`, and its trials, against those of the release. Exits 1 if a target is missed.

Both run at once, each on half of the cores, so that a host's slow spells hit them alike. What is committed is measured.
"""

import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from dmagate.host import paths
from dmagate.results import store
from dmagate.results.model import Cell

RELEASE = "4ae58d8"


def cold_run(folder: Path, commit: str, cpus: list[int]) -> tuple[float, dict[str, Cell]]:
    """Seconds from a fresh clone with empty caches to the report, and the cells."""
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
    return seconds, {cell.id: cell for cell in found.cells}


def per_trial(cells: list[Cell]) -> float:
    """A cell's seconds include the boots that it needed."""
    seconds, trials = sum(cell.evidence.get("seconds", 0) for cell in cells), sum(cell.trials for cell in cells)
    print(f"  {len(cells)} cells, {trials} trials, {seconds:.0f} s")
    return float(seconds / trials)


def main(folder: Path) -> bool:
    cpus = sorted(os.sched_getaffinity(0))
    if not (half := len(cpus) // 2):
        sys.exit("this needs two cores")
    with ThreadPoolExecutor(2) as pool:
        runs = pool.map(cold_run, (folder / "old", folder / "new"), (RELEASE, "HEAD"), (cpus[:half], cpus[-half:]))
    (old_time, old), (new_time, new) = runs
    print(f"cold make run: {new_time:.0f} s, and the release's {old_time:.0f} s: {new_time / old_time:.2f} (target: 1)")
    print("the released cells, now and in the release:")
    ratio = per_trial([new[name] for name in old]) / per_trial(list(old.values()))
    print(f"a trial takes {ratio:.2f} of the released time (target: 0.6)")
    return new_time <= old_time and ratio <= 0.6


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        sys.exit(not main(Path(temporary)))
