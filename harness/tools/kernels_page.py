"""Prints docs/kernel-verdicts.md, from the recorded verdicts of Debian's kernels."""

import verdicts

from dmagate.machine.tables import DEVICES
from dmagate.results.model import Verdict
from dmagate.scenarios import catalogue

HEAD = """\
# Verdicts by kernel version

These are Debian's unmodified kernels, under `strict`, behind Intel's IOMMU. An entry names the
devices on which the scenario is `exposed`. `blocked` means that it is so on every device to which the scenario applies.
[Your kernel](kernels.md#what-differs-between-versions) explains the differences.

`make docs` writes this page from `results/verdicts.txt`. To add or renew a column:

```sh
dmagate run -p strict --kernel ...
make results FROM=dmagate-out
```
"""


def _entry(by_device: dict[str, Verdict]) -> str:
    def devices(verdict: Verdict) -> str:
        return ", ".join(device for device, each in by_device.items() if each is verdict)

    unjudged = devices(Verdict.INCONCLUSIVE)
    notable = "; ".join(filter(None, [devices(Verdict.EXPOSED), unjudged and f"`inconclusive` on {unjudged}"]))
    return notable or ("`blocked`" if devices(Verdict.BLOCKED) else "`n/a`" if by_device else "not run")


def page() -> str:
    found: dict[str, dict[str, dict[str, Verdict]]] = {}
    for place, entry in verdicts.load().items():
        if not place.series.endswith("-dmagate") and place.protection == "strict" and DEVICES[place.device].default:
            found.setdefault(entry.release, {}).setdefault(place.scenario, {})[place.device] = entry.verdict
    releases = sorted(found, key=verdicts.numbers_of)
    rows = [["scenario", *releases], ["---"] * (len(releases) + 1)]
    rows += ([f"`{name}`", *(_entry(found[each].get(name, {})) for each in releases)] for name in catalogue.load())
    return "\n".join([HEAD, *(f"| {' | '.join(row)} |" for row in rows), ""])


if __name__ == "__main__":
    print(page(), end="")
