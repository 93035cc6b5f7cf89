"""What the page shows of a run: its findings, and the rows of its matrices."""

from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from operator import attrgetter

from dmagate.gate.cases import BAD, Case, Status
from dmagate.gate.rules import RunJudgement
from dmagate.reports import breaches, leads, markup, story, wording
from dmagate.reports.choices import Choices
from dmagate.reports.evidence import Evidence
from dmagate.reports.topic import Fact, some
from dmagate.results.model import CHECK, Cell

ACCEPTED = Status.WAIVED, Status.KNOWN, Status.UNCLAIMED
FIRST = ("at", "called at", story.LOOK_AT)  # the facts that say where to look


@dataclass(frozen=True)
class Finding:
    """What summary.md says of a cause or of a group of cells, and all that it has no room for."""

    anchor: str
    lead: leads.Lead
    html: str

    @property
    def line(self) -> str:
        """What follows its name in a list."""
        first, cases = self.lead.first, (self.lead.first, *self.lead.others)
        under = some(of.protection for case in cases if (of := case.cell or case.breach))
        what = first.breach.title if first.breach else first.excuse or first.why
        return f"{first.status}{f' (under {under})' if under else ''}: {what}"


def weakness_of(scenario: str, weakness: str) -> str:
    """A check holds the driver to every rule."""
    return "" if scenario == CHECK else weakness


def _place(case: Case | None) -> str:
    if not case or not case.cell:
        return "<td>"
    label, kind = wording.label(case), f"{markup.verdict_class(case.cell.verdict)} {case.status.name}"
    return f'<td><a href="#{case.id}" class="{kind}" aria-label="{label}: {case.id}">{label}</a>'


def _traces(lead: leads.Lead) -> Mapping[str, list[str]]:
    """From another of the cells, if the first has none."""
    if lead.first.breach:
        return lead.first.breach.traces
    for case in (lead.first, *lead.others):
        if case.cell and (blocks := Evidence.of(case.cell, "traces", "report").blocks):
            return blocks if case is lead.first else {f"{title}, in {case.id}": blocks[title] for title in blocks}
    return {}


class Page:
    def __init__(self, judgement: RunJudgement) -> None:
        self.results, self.run = judgement.results, Choices(judgement.results)
        self.anchors = {cell.id: cell.id for cell in self.results.cells}
        self.statuses = dict.fromkeys(case.status for case in judgement.cases if case.cell)
        others = [leads.Lead(first, rest) for first, *rest in breaches.alike(judgement, *ACCEPTED)]
        alike: dict[tuple[str, Status, str], list[Case]] = {}
        for case in (each for each in wording.notable(judgement) if each.status not in BAD):
            alike.setdefault((case.name, case.status, case.excuse), []).append(case)
        others += [leads.Lead(first, rest, "of the same scenario") for first, *rest in alike.values()]
        found = [self._finding(number, lead) for number, lead in enumerate([*leads.of(judgement), *others], 1)]
        self.stopping = [each for each in found if each.lead.first.status in BAD]
        self.accepted = found[len(self.stopping) :]
        self._causes: dict[str, dict[str, Finding]] = {}  # by cell and id
        for each in found:
            for breach in filter(None, (case.breach for case in (each.lead.first, *each.lead.others))):
                for name in breach.cells:
                    self._causes.setdefault(name, {})[breach.id] = each

    def _finding(self, number: int, lead: leads.Lead) -> Finding:
        told, cases, facts, command = lead.told(self.run), (lead.first, *lead.others), [], ""
        if breach := lead.first.breach:
            facts += [Fact("what", breach.title)] if breach.title not in lead.first.why else []
            facts.append(Fact("rule", f"{breach.rule}; it was broken at {breach.call}"))
        seen = [name for case in cases for name in (case.breach.cells if case.breach else ())]
        for fact in told.facts:
            if fact.name == "repeat":
                command = fact.text
            elif fact.name == "seen" or (lead.shared and fact.name.endswith(lead.shared)):
                facts.append(replace(fact, cells=seen or [case.id for case in lead.others]))
            elif fact.name != "or waive it" or lead.first.status in BAD:
                facts.append(fact)
        facts.sort(key=lambda fact: (bool(fact.name), fact.name not in FIRST))
        title, traces = markup.text(told.title), markup.blocks(_traces(lead), 4)
        if lead.first.cell:
            title = title.replace(lead.first.id, markup.link(lead.first.id), 1)
        html = f"<h3>{title}</h3>{markup.topic(replace(told, facts=facts), self.anchors)}"
        html += (traces and markup.details("The whole traces", traces)) + markup.command(command, 4)
        return Finding(f"finding-{number}", lead, html)

    def causes_to_tell(self, cell: Cell) -> list[Finding]:
        """In full, in the cell: those that fail the gate, and all of a check, whose verdict they are."""
        causes = self._causes.get(cell.id, {}).values()
        return [each for each in causes if each.lead.first.status in BAD or cell.scenario == CHECK]

    def links(self, cell: Cell) -> Mapping[str, str]:
        """The anchor of each id that a cell's facts may name."""
        causes = {name: each.anchor for name, each in self._causes.get(cell.id, {}).items()}
        return ChainMap(causes, self.anchors) if causes else self.anchors

    def values(self, field: str) -> Iterable[str]:
        """Those that the cells have."""
        return dict.fromkeys(map(attrgetter(field), self.results.cells))

    def rows(self, matrix: wording.Matrix) -> Iterator[str]:
        for (scenario, weakness), row in matrix.rows.items():
            about = self.results.scenarios.get(scenario)
            title = f' title="{markup.text(about.summary)}"' if about else ""
            name = f'{markup.text(scenario)} <span class="meta">{markup.text(weakness_of(scenario, weakness))}</span>'
            yield f'<tr><th scope="row"{title}>{name}{"".join(map(_place, row))}\n'
