"""Rewrites the tables of docs/drivers.md, from the recorded verdicts of the generic devices."""

import re
from collections.abc import Iterator

import verdicts

from dmagate.host import paths
from dmagate.machine.tables import DEVICES, PROTECTIONS, Weakness
from dmagate.results.model import Verdict
from dmagate.scenarios import catalogue

PAGE = paths.ROOT / "docs/drivers.md"


def _summary(found: list[Verdict]) -> str:
    if not (applying := [each for each in found if each is not Verdict.NOT_APPLICABLE]):
        return "n/a" if found else "not run"
    counts, doubts = f"{found.count(Verdict.EXPOSED)} of {len(applying)}", found.count(Verdict.INCONCLUSIVE)
    return f"{counts}, {doubts} inconclusive" if doubts else counts


def _tables() -> Iterator[str]:
    weaknesses = {name: each.weakness for name, each in catalogue.load().items()}
    releases: dict[str, dict[tuple[str, str], dict[str, Verdict]]] = {}
    for place, entry in sorted(verdicts.load().items()):
        if DEVICES[place.device].generic:
            rows = releases.setdefault(entry.release, {})
            rows.setdefault((place.device, place.protection), {})[place.scenario] = entry.verdict
    for release, rows in sorted(releases.items()):
        yield f"### Linux {release}\n"
        yield f"| device | protection | {' | '.join(Weakness)} | breaks a claim |"
        yield "|---" * (len(Weakness) + 3) + "|"
        for device, protection in ((d, p) for d in DEVICES for p in PROTECTIONS if (d, p) in rows):
            cells, claims = rows[device, protection], PROTECTIONS[protection].claims
            counts = [_summary([v for name, v in cells.items() if weaknesses[name] is each]) for each in Weakness]
            broken = [f"`{name}`" for name, v in cells.items() if v is Verdict.EXPOSED and weaknesses[name] in claims]
            yield f"| `{device}` | `{protection}` | {' | '.join(counts)} | {', '.join(broken)} |"
        yield ""


def page() -> str:
    before, _, after = re.split(r"(### Linux .*?)(?=^## )", PAGE.read_text(), maxsplit=1, flags=re.S | re.M)
    return before + "\n".join([*_tables(), after])


if __name__ == "__main__":
    PAGE.write_text(page())
