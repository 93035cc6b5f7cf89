"""Rewrites the tables of docs/drivers.md from results/drivers.json. Given results, it first records their verdicts."""

import json
import re
import sys
from pathlib import Path

from dmagate.host import paths
from dmagate.machine.tables import DEVICES, PROTECTIONS, Weakness
from dmagate.results import store
from dmagate.results.model import Results
from dmagate.scenarios import catalogue

RECORD, PAGE = paths.ROOT / "results/drivers.json", paths.ROOT / "docs/drivers.md"
Record = dict[str, dict[str, dict[str, dict[str, str]]]]  # verdicts, by kernel, protection, device and scenario


def _add(record: Record, found: Results) -> None:
    for cell in found.cells:
        if cell.device in DEVICES and cell.iommu in ("intel", "none"):
            devices = record.setdefault(found.kernel.release, {}).setdefault(cell.protection, {})
            devices.setdefault(cell.device, {})[cell.scenario] = cell.verdict


def _summary(verdicts: list[str]) -> str:
    judged = [each for each in verdicts if each != "n/a"]
    doubt = f", {judged.count('inconclusive')} inconclusive" * ("inconclusive" in judged)
    return f"{judged.count('exposed')} of {len(judged)}{doubt}" if judged else "n/a" if verdicts else "not run"


def tables(record: Record) -> str:
    weaknesses = {name: each.weakness for name, each in catalogue.load().items()}
    lines = []
    for release, protections in sorted(record.items()):
        lines += [f"### Linux {release}\n", f"| device | protection | {' | '.join(Weakness)} | breaks a claim |"]
        lines.append("|---" * (len(Weakness) + 3) + "|")
        for device, protection in ((d, p) for d in DEVICES for p in PROTECTIONS if d in protections.get(p, ())):
            cells, claims = protections[protection][device], PROTECTIONS[protection].claims
            counts = [_summary([v for name, v in cells.items() if weaknesses[name] is each]) for each in Weakness]
            broken = [f"`{name}`" for name, v in cells.items() if v == "exposed" and weaknesses[name] in claims]
            lines.append(f"| `{device}` | `{protection}` | {' | '.join(counts)} | {', '.join(broken)} |")
        lines.append("")
    return "\n".join(lines)


def page() -> str:
    before, _, after = re.split(r"(### Linux .*?)(?=^## )", PAGE.read_text(), maxsplit=1, flags=re.S | re.M)
    return f"{before}{tables(json.loads(RECORD.read_text()))}\n{after}"


if __name__ == "__main__":
    record: Record = json.loads(RECORD.read_text())
    for path in sys.argv[1:]:
        _add(record, store.load(Path(path)))
    RECORD.write_text(json.dumps(record, indent=1, sort_keys=True) + "\n")
    PAGE.write_text(page())
