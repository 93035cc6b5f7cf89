"""What the reports say of the code that ran."""

from collections.abc import Iterable, Iterator
from itertools import groupby

from dmagate.results.coverage import Covered, Role, Tally
from dmagate.results.model import Results

TITLES = {Role.DRIVER: "driver", Role.DMA: "DMA layer", Role.IOMMU: "IOMMU's driver"}


def _share(tallies: Iterable[Tally]) -> str:
    counts = [(len(each.ran), len(each.not_run)) for each in tallies]
    return f"{sum(ran for ran, _ in counts)} of {sum(map(sum, counts))}"


def line(results: Results) -> list[str]:
    """None for results that have no coverage."""
    units = results.coverage.values()
    having = {title: [each.functions for each in units if each.role is role] for role, title in TITLES.items()}
    parts = ", ".join(f"{title} {_share(found)}" for title, found in having.items() if found)
    whole = f"{_share(each.functions for each in units)} functions ran ({parts})"
    return [f"Coverage: {whole}, and {_share(each.calls for each in units)} DMA calls"] if units else []


def heading(name: str, unit: Covered) -> str:
    return f"{name} ({TITLES[unit.role]}): {_share([unit.functions])} functions, {_share([unit.calls])} DMA calls"


def not_run(unit: Covered) -> Iterator[tuple[str, list[str]]]:
    """Titled lists, one for each file if there is debug information."""
    for kind, tally in (("DMA calls", unit.calls), ("Functions", unit.functions)):
        places = [(*unit.lines.get(name, "").rpartition(":")[::2], name) for name in tally.not_run]
        places.sort(key=lambda each: (each[0], len(each[1]), each[1]))
        for file, found in groupby(places, lambda each: each[0]):
            listed = [f"{file}:{number} {name}" if file else name for _, number, name in found]
            yield f"{kind} that did not run" + (f" in {file}" if file else ""), listed
