"""What the page shows of a run: its findings, and each cell's facts."""

from collections import ChainMap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import islice

from dmagate.gate.cases import BAD, Case, Status
from dmagate.gate.rules import RunJudgement
from dmagate.reports import breaches, leads, story, wording
from dmagate.reports.blame import Blame
from dmagate.reports.choices import Choices
from dmagate.reports.evidence import Action, Evidence
from dmagate.reports.topic import Fact, Topic, some
from dmagate.results.model import CHECK, Cell, Verdict

ACCEPTED = Status.WAIVED, Status.KNOWN, Status.UNCLAIMED
FIRST = ("at", "called at", story.LOOK_AT)  # the facts that say where to look


@dataclass(frozen=True)
class Finding:
    """What summary.md says of a cause or of a group of cells, and all that it has no room for."""

    anchor: str
    lead: leads.Lead
    topic: Topic
    command: str
    traces: Mapping[str, list[str]]

    @property
    def line(self) -> str:
        """What follows its name in a list."""
        first, cases = self.lead.first, (self.lead.first, *self.lead.others)
        under = some(of.protection for case in cases if (of := case.cell or case.breach))
        what = first.breach.title if first.breach else first.excuse or first.why
        return f"{first.status}{f' (under {under})' if under else ''}: {what}"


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
        return Finding(f"finding-{number}", lead, replace(told, facts=facts), command, _traces(lead))

    def causes_to_tell(self, cell: Cell) -> list[Finding]:
        """In full, in the cell: those that fail the gate, and all of a check, whose verdict they are."""
        causes = self._causes.get(cell.id, {}).values()
        return [each for each in causes if each.lead.first.status in BAD or cell.scenario == CHECK]

    @staticmethod
    def weakness(scenario: str, weakness: str) -> str:
        """A check holds the driver to every rule."""
        return "" if scenario == CHECK else weakness

    def about(self, scenario: str, weakness: str) -> str:
        about = self.results.scenarios[scenario]
        hit = f" It is a hit if {about.effect}. Weakness: {weakness}."
        return about.summary + ("" if scenario == CHECK else hit)

    def links(self, cell: Cell) -> Mapping[str, str]:
        """The anchor of each id that a cell's facts may name."""
        causes = {name: each.anchor for name, each in self._causes.get(cell.id, {}).items()}
        return ChainMap(causes, self.anchors) if causes else self.anchors

    def facts(self, case: Case, shown: Evidence) -> list[Fact]:
        """Of a cell's panel. Those of an exposed one end in what would block it, so that its cost can follow."""
        cell = case.cell
        assert cell
        facts = [Fact("the gate", f"It {case.status}{f': {case.why}' if case.why != cell.reason else ''}.")]
        if cell.mode and cell.mode != cell.protection:
            summary = known.summary if (known := self.results.claims.get(cell.mode)) else ""
            facts.append(Fact("mode found", f"{cell.mode}: {summary}" if summary else cell.mode))
        told = [Fact("told", each) for each in shown.told]
        if cell.verdict is Verdict.BLOCKED:
            witnesses = dict.fromkeys(story.witnesses(cell).values())
            told.append(Fact("witness", "; ".join(witnesses) or "no witness on record"))
        if case.status in BAD:
            facts += islice(Blame(case).facts(), 1)
        diagnosis = story.diagnosis(case, shown, self.run)
        row = [each for each in diagnosis if each.name in story.ROW]
        if cell.verdict is Verdict.EXPOSED and not row:
            row = [Fact("blocked by", "no protection in these results")]
        return [*facts, *(each for each in diagnosis if each.name not in story.ROW), *told, *row]

    @staticmethod
    def actions(shown: Evidence) -> Iterator[tuple[int, Action, str]]:
        """Each with the number that were dropped before it, and what is to be said of it."""
        last = 0
        for each in shown.actions:
            yield max(0, each.number - last - 1), each, each.role or (each.maker and f"a canary from {each.maker}")
            last = each.number

    @staticmethod
    def variants(cell: Cell, shown: Evidence) -> dict[tuple[Verdict, str, str], list[str]]:
        """By their verdict, their hits, and their reason or witness. Those that are alike share a row."""
        alike, witnesses = dict[tuple[Verdict, str, str], list[str]](), story.witnesses(cell)
        for name, each in cell.variants.items():
            why = [each.reason, witnesses.get(name, "")]
            for outcome, text in shown.controls.get(name, {}).items():
                if not any(text in said for said in why):
                    why.append(f"aim control{'' if outcome == 'control' else ', ' + outcome.replace('_', ' ')}: {text}")
            tally = f"{each.hits} of {each.trials}" + (f"; retries: {each.retries}" if each.retries else "")
            alike.setdefault((each.verdict, tally, "; ".join(filter(None, why))), []).append(name)
        return alike
