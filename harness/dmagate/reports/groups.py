"""Gathers the cases that look to have one cause, so that it is told once."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from dmagate.gate.cases import Case, Status
from dmagate.reports.evidence import CRASH, Evidence
from dmagate.reports.topic import count
from dmagate.reports.wording import heading, plain

TALLY = re.compile(r" \(\d+ of \d+ trials[^)]*\)")
ADDRESS = re.compile(r"\b(0x)?[0-9a-f]{8,}\b|\b(CPU|PID): \d+|CPU#\d+|\[ *\d+\.\d+\]")


@dataclass(frozen=True)
class Group:
    shared: str
    first: Case
    others: list[Case]

    @property
    def bridge(self) -> list[str]:
        """What leads from the first one's story to the names of the others."""
        if not self.others:
            return []
        told = self.first.cell.guards if self.first.cell else []
        failing = (each.cell for each in self.others if each.cell and each.status is Status.FAILS)
        files = dict.fromkeys(file for cell in failing for file in cell.guards if file not in told)
        more = f"; for them, see also {' '.join(files)}" if files else ""
        return [
            plain(line) for line in (*self._traces(), f"{count(len(self.others), 'more cell')} {self.shared}{more}")
        ]

    def _traces(self) -> Iterator[str]:
        """Those of another cell, if the first has none."""
        for case in (self.first, *self.others):
            if case.cell and (blocks := Evidence.of(case.cell, "traces", "report").blocks):
                for title, lines in blocks.items() if case is not self.first else ():
                    yield from (f"{title}, in {case.id}:", *(f"| {line}" for line in lines))
                return


def _cause(case: Case) -> tuple[str, ...]:
    """What the group shares, in words, and then whatever else its members have to agree in."""
    if case.cell and case.cell.stray_report and case.status is not Status.FAILS:
        return ("with the same stray report",)
    if not (cell := case.cell) or case.status is not Status.FAILS:
        return "for the same reason", TALLY.sub("", case.why)
    if cell.in_force is False:
        return f"in which {cell.protection} was not in force", cell.protection
    if cell.reason.startswith(CRASH):
        return f"with the same report from the kernel on {cell.device}", ADDRESS.sub("", TALLY.sub("", cell.reason))
    mappings = Evidence.of(cell, "actions").mappings
    if cell.weakness == "driver":  # each driver has its own check of each value
        return f"in which the same fault misleads the driver of {cell.device}", cell.scenario
    if not mappings:
        return f"of the same scenario under {cell.protection}", cell.scenario
    # Protections build on one another, so one fault shows under several. An aim control is always live.
    mapping = "cached" if "cached" in mappings else "+".join(mappings)
    return (f"with what looks like the same cause (weakness {cell.weakness}, mapping {mapping})",)


def _is_shrunk(case: Case) -> bool:
    """Such a case says the most, so it is told first."""
    return bool(case.cell and Evidence.of(case.cell, "detail").detail.startswith("smallest case"))


def of(cases: Iterable[Case]) -> list[Group]:
    alike: dict[tuple[str, ...], list[Case]] = {}
    for case in sorted(cases, key=lambda each: not _is_shrunk(each)):
        stray = ADDRESS.sub("", case.cell.stray_report) if case.cell else ""
        alike.setdefault((*_cause(case), case.status, stray), []).append(case)
    # Those that have more to say come first, since a long list is cut.
    return [
        Group(key[0], first, sorted(others, key=lambda each: -len(briefly(each))))
        for key, (first, *others) in alike.items()
    ]


def briefly(case: Case) -> list[str]:
    """What is a case's own, once its cause has been told."""
    detail = Evidence.of(case.cell, "detail").detail if case.cell and case.status is Status.FAILS else ""
    return [heading(case), *([plain(f"detail: {detail}")] if detail and not detail.startswith(CRASH) else [])]
