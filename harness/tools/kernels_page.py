"""Prints docs/kernel-verdicts.md from results/kernels/. Results that are given as arguments are filed there first."""

import re
import sys
from pathlib import Path

from dmagate.host import paths
from dmagate.results import store
from dmagate.results.model import Cell, Results, Verdict

FOLDER = paths.ROOT / "results/kernels"
HEAD = """\
# Verdicts by kernel version

These are Debian's unmodified kernels with their headers, under `strict`, behind Intel's IOMMU. An entry names the
devices on which the scenario is `exposed`. `blocked` means that it is so on every device to which the scenario applies.
[Your kernel](kernels.md#what-differs-between-versions) explains the differences.

`make docs` writes this page from `results/kernels/`. To add or renew a column:

```sh
dmagate run -p strict --kernel ...
python harness/tools/kernels_page.py dmagate-out >docs/kernel-verdicts.md
```
"""


def _numbers(found: Results) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", found.kernel.release)[:2]))


def file(path: Path) -> None:
    """Keep the verdicts and their reasons. The evidence is large, and names the host's files."""
    found = store.load(path)
    strict = [cell for cell in found.cells if (cell.protection, cell.iommu) == ("strict", "intel")]
    if not found.complete or not strict:
        sys.exit(f"{path} is not of a whole run under strict")
    found.cells, found.plan, found.terms = strict, None, None
    for cell in strict:
        cell.evidence, cell.guards, cell.variants = {}, [], {}
    store.save_as(found, FOLDER / "{}.{}.json".format(*_numbers(found)))


def _entry(cells: list[Cell]) -> str:
    def devices(verdict: Verdict) -> str:
        return ", ".join(cell.device for cell in cells if cell.verdict is verdict)

    unjudged = devices(Verdict.INCONCLUSIVE)
    notable = "; ".join(filter(None, [devices(Verdict.EXPOSED), unjudged and f"`inconclusive` on {unjudged}"]))
    return notable or ("`blocked`" if devices(Verdict.BLOCKED) else "`n/a`" if cells else "not run")


def page() -> str:
    kernels = sorted(map(store.load, FOLDER.glob("*.json")), key=_numbers)
    rows = [["scenario", *(found.kernel.release for found in kernels)], ["---"] * (len(kernels) + 1)]
    for name in dict.fromkeys(cell.scenario for found in reversed(kernels) for cell in found.cells):
        rows.append([f"`{name}`", *(_entry([c for c in found.cells if c.scenario == name]) for found in kernels)])
    return "\n".join([HEAD, *(f"| {' | '.join(row)} |" for row in rows), ""])


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        file(Path(argument))
    print(page(), end="")
