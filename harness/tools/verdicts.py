"""results/verdicts.txt: the verdicts that the tests expect and the generated pages show."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from dmagate.errors import UsageError
from dmagate.host import paths
from dmagate.machine.tables import DEVICES, NO_IOMMU, PROTECTIONS
from dmagate.results.model import Cell, Results, Verdict
from dmagate.scenarios import catalogue

FILE = paths.ROOT / "results/verdicts.txt"
REFERENCE = "6.12-dmagate"
IOMMUS = ("intel", NO_IOMMU)
HEAD = """\
# Measured verdicts, behind Intel's IOMMU. `make results` renews them. A kernel is the reference kernel if its name ends
# in -dmagate, and otherwise Debian's. A variant has a line only if it differs from its cell somewhere;
# `=` is the cell's verdict. `.` was not run. Under a protection with a `?`, only the cells were recorded.
"""
AS_CELL, NOT_RUN, CELLS_ONLY = "=", ".", "?"


class Place(NamedTuple):
    series: str
    device: str
    protection: str
    scenario: str


@dataclass(frozen=True)
class Entry:
    release: str
    verdict: Verdict
    variants: Mapping[str, Verdict] | None  # those that differ from the cell, if they were recorded


Table = dict[Place, Entry]


def numbers_of(release: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", release)))


def series_of(release: str) -> str:
    """A release without its patch level, such as 6.12-amd64. Its verdicts are expected to last."""
    major, minor, *_ = numbers_of(release)
    flavour = re.search(r"(-[a-z][\w-]*)?$", release)
    assert flavour
    return f"{major}.{minor}{flavour[0]}"


def place_of(release: str, cell: Cell) -> Place:
    return Place(series_of(release), cell.device, cell.protection, cell.scenario)


def entry_of(release: str, cell: Cell) -> Entry:
    differing = {name: each.verdict for name, each in cell.variants.items() if each.verdict is not cell.verdict}
    return Entry(release, cell.verdict, differing)


def entries_of(found: Results) -> Table:
    if not found.complete or (found.plan and (found.plan.append or found.plan.repeat)):
        raise UsageError("only a run that ended, with no --append or --repeat, can be recorded")
    if lacking := {each.lacks for cell in found.cells for each in cell.variants.values() if each.lacks}:
        raise UsageError(f"a run that lacks {', '.join(sorted(lacking))} cannot be recorded")
    usual = (cell for cell in found.cells if cell.iommu in IOMMUS)
    known = (cell for cell in usual if cell.device in DEVICES and cell.protection in PROTECTIONS)
    return {place_of(found.kernel.release, cell): entry_of(found.kernel.release, cell) for cell in known}


def parse(text: str) -> Table:
    table: Table = {}
    variants: dict[Place, dict[str, Verdict]] = {}
    for section in text.split("\n\n")[1:]:
        heading, *lines = section.splitlines()
        release, device, *columns = heading.split()
        for line in lines:
            name, *words = line.split()
            if not line.startswith(" "):
                scenario = name
            for column, word in zip(columns, words, strict=True):
                place = Place(series_of(release), device, column.removesuffix(CELLS_ONLY), scenario)
                if word in (AS_CELL, NOT_RUN):
                    continue
                if line.startswith(" "):
                    variants[place][name] = Verdict(word)
                else:
                    variants[place] = {}
                    table[place] = Entry(release, Verdict(word), None if CELLS_ONLY in column else variants[place])
    return table


def load() -> Table:
    return parse(FILE.read_text())


def _section(title: str, cells: Mapping[tuple[str, str], Entry], scenarios: list[str]) -> Iterator[str]:
    """`cells` goes by scenario and protection. The widths are fixed, so that one change alters one line."""

    def line(name: str, words: list[str]) -> str:
        return " ".join([name.ljust(40), *(word.ljust(11) for word in words)]).rstrip()

    protections = [name for name in PROTECTIONS if any(name == protection for _, protection in cells)]
    coarse = {protection for (_, protection), entry in cells.items() if entry.variants is None}
    yield line(title, [name + CELLS_ONLY if name in coarse else name for name in protections])
    for scenario in scenarios:
        row = [cells.get((scenario, name)) for name in protections]
        if any(row):
            yield line(scenario, [entry.verdict if entry else NOT_RUN for entry in row])
        known = [
            entry.variants if entry and name not in coarse else None
            for name, entry in zip(protections, row, strict=True)
        ]
        for variant in sorted({name for each in known for name in each or ()}):
            yield line(f"  {variant}", [NOT_RUN if each is None else each.get(variant, AS_CELL) for each in known])


def as_text(table: Table) -> str:
    def section_of(item: tuple[Place, Entry]) -> tuple[bool, tuple[int, ...], str, int]:
        place, entry = item
        return place.series != REFERENCE, numbers_of(entry.release), entry.release, list(DEVICES).index(place.device)

    lines, scenarios = [HEAD], list(catalogue.load())
    for (_, _, release, number), items in groupby(sorted(table.items(), key=section_of), section_of):
        cells = {(place.scenario, place.protection): entry for place, entry in items}
        lines += [*_section(f"{release} {list(DEVICES)[number]}", cells, scenarios), ""]
    return "\n".join(lines)
