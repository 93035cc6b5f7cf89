"""Times what users wait for, through the command line and beside the release. Exits 1 if a target is missed.

Each command has one job, and runs at the same time as the release's. `metering.py` says what its seconds are.
"""

import argparse
import heapq
import os
import statistics
import subprocess
import sys
import tempfile
import venv
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from random import Random

from metering import Cost, metered

from dmagate.cell import schedule
from dmagate.cell.plan import CellKey
from dmagate.cell.work import Task
from dmagate.host import cache, paths
from dmagate.machine import translations
from dmagate.machine.tables import BUILT_IN, DEVICES
from dmagate.results import store
from dmagate.results.model import FALSE_VALUES
from dmagate.scenarios import catalogue
from mutants import building, regressions

RELEASE = "b29ecaa"
ONE_CELL = "run -j1 -p strict -d e1000e -k firewall.rewrite"
BUILT = ("sources", "qemu", "linux", "initramfs", "nic", "acpi")  # what a wheel brings, or has no need of
BARE_BOOT = """
from dmagate.cli.common import prepare
from dmagate.machine.vm import Machine
import sys
spec = prepare(None).spec("strict", "e1000e", "intel")
for _ in range(int(sys.argv[1])):
    with Machine(spec) as machine:
        machine.start()
        machine.await_boot()
"""
PATCH = """--- a/drivers/net/ethernet/intel/e1000e/netdev.c
+++ b/drivers/net/ethernet/intel/e1000e/netdev.c
@@ -4700,1 +4700,2 @@ int e1000e_close(struct net_device *netdev)
 \tint count = E1000_CHECK_RESET_COUNT;
+\tcount++;
"""


def bare_boot(boots: int = 5) -> Cost:
    """From QEMU's start to the agent's greeting. No translations are shared, so that this stays a yardstick."""
    command, env = [sys.executable, "-c", BARE_BOOT], os.environ | {translations.VARIABLE: translations.Use.OFF}
    none, some = (metered([*command, str(count)], env=env) for count in (0, boots))
    return Cost((some.cpu - none.cpu) / boots, (some.idle - none.idle) / boots, (some.wall - none.wall) / boots, 0)


@dataclass(frozen=True)
class Version:
    root: Path
    cache: Path
    out: Path

    def __call__(self, words: str, *more: object) -> Cost:
        env = os.environ | {"PYTHONPATH": str(self.root / "harness"), "DMAGATE_CACHE": str(self.cache)}
        self.out.mkdir(exist_ok=True)
        return metered([sys.executable, "-m", "dmagate", *words.split(), *map(str, more)], env=env, cwd=self.out)

    def after_one(self, words: str, *more: object) -> Cost:
        """The first builds what is needed, and leaves the witnesses."""
        self(words, *more)
        return self(words, *more)

    def from_a_wheel(self, words: str) -> Cost:
        """With what is built, and nothing else in the cache."""
        with tempfile.TemporaryDirectory() as folder:
            for kind in (each for each in BUILT if (self.cache / each).exists()):
                Path(folder, kind).symlink_to(self.cache / kind)
            return Version(self.root, Path(folder), self.out)(words)


def passed(cost: Cost) -> Cost:
    if cost.status:
        sys.exit(f"a command that should pass exited {cost.status}")
    return cost


class Waits:
    def __init__(self, folder: Path, given: argparse.Namespace) -> None:
        (tree := folder / "release").mkdir()
        archive = subprocess.run(["git", "archive", RELEASE], cwd=paths.ROOT, check=True, capture_output=True).stdout
        subprocess.run(["tar", "-x"], cwd=tree, check=True, input=archive)
        self._now = Version(paths.ROOT, cache.root(), given.out or folder / "now")
        self._then = Version(tree, given.release_cache or cache.root() / "release", folder / "then")
        self._given = given

    def _beside(self, title: str, how: Callable[..., Cost], words: str, target: float | None = None) -> bool:
        with ProcessPoolExecutor(2) as pool:
            now, then = map(passed, pool.map(how, (self._now, self._then), (words, words)))
        aim = f" (target: {target:g})" if target else ""
        print(f"{title}: {now}; the release: {then}; {now.seconds / then.seconds:.2f} times{aim}", flush=True)
        return not target or now.seconds <= target * then.seconds

    def cell(self) -> bool:
        self._beside("one cell", Version.after_one, ONE_CELL)
        return self._beside("a first verdict", Version.from_a_wheel, ONE_CELL, 1)

    def wheels(self) -> bool:
        """By the clock, from a new installation and an empty home folder."""
        times = []
        for wheel in self._given.wheel:
            with tempfile.TemporaryDirectory() as folder:
                venv.create(home := Path(folder), with_pip=True)
                install = passed(metered([home / "bin/pip", "install", wheel]))
                env = {"HOME": folder, "PATH": str(home / "bin")}
                times.append(passed(metered([home / "bin/dmagate", *ONE_CELL.split()], env=env, cwd=home)).wall)
            print(f"{wheel.name}: installed in {install.wall:.0f} s; a first verdict in {times[-1]:.1f} s (target: 60)")
        return all(seconds <= 60 for seconds in times)

    def device(self) -> bool:
        return self._beside("one device", Version.__call__, "run -j1 -d nvme")

    def default(self) -> bool:
        """The release's cells are all but those of false values. They do more now, as `reach.idle` has grown."""
        for version in (self._now, self._then):
            passed(version(ONE_CELL))
        with ProcessPoolExecutor(2) as pool:
            released = pool.submit(self._then, "run -j1")
            same = passed(pool.submit(self._now, "run -j1 --out same -k", f"not {FALSE_VALUES}").result())
            whole, then = passed(pool.submit(self._now, "run -j1").result()), passed(released.result())
        print(f"the release's default run: {then}")
        print(f"its cells now: {same}; {same.seconds / then.seconds:.2f} times (target: 0.5)")
        print(f"the default run: {whole}; {whole.seconds / then.seconds:.2f} times (target: 1.5)")
        print(f"its report: {passed(self._now('report dmagate-out --out again'))}", flush=True)
        return same.seconds <= then.seconds / 2 and whole.seconds <= 1.5 * then.seconds

    def workers(self) -> bool:
        """From the cells' recorded times. Each further part of a boot is charged the median time of a first cell."""
        if not (file := self._now.out / "dmagate-out" / store.FILE).exists():
            passed(self._now("run -j1"))
        cells = (cell for cell in store.load(file).cells if "seconds" in cell.evidence)
        seconds = {
            Task(CellKey(c.scenario, c.protection, c.device, c.iommu), None, ""): c.evidence["seconds"] for c in cells
        }
        tasks = schedule.in_order(seconds, catalogue.load(), BUILT_IN, hasty=False)
        firsts = {task.boot: task for task in reversed(tasks)}.values()
        boot = statistics.median(seconds[task] for task in firsts)
        for count in (1, 2, 8, 64):
            parts, ends = Counter[str](), [0.0] * count
            for task in schedule.divided(tasks, count):
                parts[task.boot] += seconds[task] + (0 if task in firsts or task.boot in parts else boot)
            for length in parts.values():
                heapq.heappush(ends, heapq.heappop(ends) + length)
            print(f"{count} workers would take {max(ends):.0f} s for the cells, in {len(parts)} parts")
        return True

    def commands(self) -> bool:
        self._now.out.mkdir(exist_ok=True)
        (self._now.out / "patch").write_text(PATCH)
        check = self._now.after_one("check -p strict -d e1000e -c", "ethtool -G $DEVICE rx 128")
        print(f"check: {passed(check)}")
        print(f"--diff of a driver: {passed(self._now('run -j1 -p strict --out diff --diff patch'))}", flush=True)
        self._beside("audit", Version.after_one, "audit -j1 -p deferred -d nvme")
        return self._beside("bench", Version.after_one, "bench dmapool -j1")

    def kernels(self) -> bool:
        for kernel in self._given.kernel:
            words = "run -j1 -p strict -d nvme --out kernel " + " ".join(f"--kernel {each}" for each in kernel)
            self._beside(f"one cell of {kernel[0].name}", Version.after_one, f"{words} -k rights.transmit")
            print(f"a boot's cells on it: {self._now(words)}", flush=True)
        return True

    def boots(self) -> bool:
        """With the controls and a short cell."""
        words = "run -j1 -p strict -k sweep.pool --out boot -d"
        seconds = {name: passed(self._now.after_one(words, name)).seconds for name in DEVICES}
        print("boots beside nvme's:", ", ".join(f"{name} {at / seconds['nvme']:.2f}" for name, at in seconds.items()))
        return max(seconds.values()) <= 2 * seconds["nvme"]

    def regressions(self) -> bool:
        """Without a baseline. One that the run does not report counts as the slowest."""
        known, boot, times = regressions.load(), bare_boot().seconds, []
        kernel = [word for part in building.build(known).parts for word in ("--kernel", part)]
        scored = [each for each in known if each.half in regressions.HALVES and not each.no_effect]
        self._now(ONE_CELL, *kernel, "--out", "mutant")
        for each in Random(0).sample(scored, min(self._given.sample or len(scored), len(scored))):
            cost = self._now(
                "run -j1 --fail-fast --out mutant", *kernel, *each.options, "--append", f"mutant={each.name}"
            )
            times.append(cost.seconds if cost.status == 1 else float("inf"))
            print(f"  {each.name}: exit {cost.status} after {cost}", flush=True)
        median = statistics.median(times)
        print(f"the median of {len(times)} regressions: {median:.1f} s, {median / boot:.1f} bare boots (target: 5)")
        return median <= 5 * boot


PARTS: Mapping[str, Callable[[Waits], bool]] = {
    name: part for name, part in vars(Waits).items() if not name.startswith("_")
}


def main(arguments: Sequence[str]) -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}; default: all")
    absolute = lambda text: Path(text).absolute()  # noqa: E731
    parser.add_argument("--kernel", type=absolute, nargs="+", action="append", default=[], help="one kernel's files")
    parser.add_argument("--wheel", type=absolute, action="append", default=[], help="one from `make dist`")
    parser.add_argument("--sample", type=int, help="so many of the regressions; default: all")
    parser.add_argument("--out", type=absolute, help="keep the results there")
    parser.add_argument("--release-cache", type=absolute, help="where the release builds; default: in the cache")
    given = parser.parse_args(arguments)
    if unknown := set(given.parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)}")
    with tempfile.TemporaryDirectory() as folder:
        waits = Waits(Path(folder), given)
        return all([PARTS[name](waits) for name in given.parts or PARTS])  # noqa: C419


if __name__ == "__main__":
    sys.exit(not main(sys.argv[1:]))
