"""Prints docs/catalogue.md, from the scenarios and the recorded verdicts."""

import verdicts

from dmagate.machine.tables import DEVICES, PROTECTIONS
from dmagate.results.model import Verdict
from dmagate.scenarios import catalogue

HEAD = """\
# The scenario catalogue

`make docs` writes this page from `attacks/` and `results/verdicts.txt`. "Stopped by" is the weakest
protection under which the reference kernel blocks the scenario behind the Intel IOMMU.
[The page on devices](drivers.md#where-a-verdict-differs-from-the-claims) explains the cells that differ from what the
weakness would predict.
"""


def page() -> str:
    table, lines = verdicts.load(), [HEAD]
    for name, scenario in catalogue.load().items():
        weakest: dict[str, str] = {}
        for protection in PROTECTIONS:
            for device in (each.name for each in DEVICES.values() if each.default):
                entry = table.get(verdicts.Place(verdicts.REFERENCE, device, protection, name))
                if entry and entry.verdict is Verdict.BLOCKED:
                    weakest.setdefault(device, protection)
        variants = [
            f"`{each.name}` ({', '.join(each.needs)})" if each.needs else f"`{each.name}`" for each in scenario.variants
        ]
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
