"""Prints docs/catalogue.md, from the scenarios and the committed baseline."""

from dmagate.host import paths
from dmagate.machine.tables import PROTECTIONS
from dmagate.results import store
from dmagate.results.model import Verdict
from dmagate.scenarios import catalogue

HEAD = """\
# The scenario catalogue

`make docs` writes this page from `attacks/` and `results/baseline/results.json`. "Stopped by" is the weakest
protection under which the reference kernel blocks the scenario behind the Intel IOMMU.
[The page on devices](drivers.md#where-a-verdict-differs-from-the-claims) explains the cells that differ from what the
weakness would predict.
"""


def page() -> str:
    cells, lines = store.load(paths.ROOT / "results/baseline").cells, [HEAD]
    for name, scenario in catalogue.load().items():
        weakest: dict[str, str] = {}
        for protection in PROTECTIONS:
            for cell in cells:
                if (cell.scenario, cell.protection, cell.verdict) == (name, protection, Verdict.BLOCKED):
                    weakest.setdefault(cell.device, protection)
        variants = [f"`{each.name}`" + f" ({', '.join(each.needs)})" * bool(each.needs) for each in scenario.variants]
        rows = {
            "Weakness": scenario.weakness,
            "Effect": scenario.effect,
            "Needs": ", ".join(scenario.needs),
            "Variants": ", ".join(variants) if len(variants) > 1 else "",
            "Stopped by": ", ".join(f"`{protection}` on {device}" for device, protection in weakest.items()),
            "Guards": ", ".join(f"`{file}`" for file in scenario.guards),
        }
        lines += [f"## {name}\n", f"{scenario.summary}\n", *([f"{scenario.notes}\n"] if scenario.notes else [])]
        lines += [*(f"- **{title}:** {text}" for title, text in rows.items() if text), ""]
    return "\n".join(lines)


if __name__ == "__main__":
    print(page(), end="")
