"""What the page shows of a run: its causes, and each cell's facts."""

from collections import ChainMap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from dmagate.gate.cases import BAD, Case, Status
from dmagate.gate.rules import RunJudgement
from dmagate.reports import breaches, groups, story, wording
from dmagate.reports.choices import Choices
from dmagate.reports.evidence import Action, Evidence
from dmagate.reports.topic import Fact, Topic
from dmagate.results.model import CHECK, Cell, Verdict


@dataclass(frozen=True)
class Cause:
    """One of the monitor's, under all the protections and devices where it has one status."""

    anchor: str
    id: str
    status: Status
    what: str
    topic: Topic


class Page:
    def __init__(self, judgement: RunJudgement) -> None:
        self.results, self.run = judgement.results, Choices(judgement.results)
        self.anchors = {cell.id: cell.id for cell in self.results.cells}
        self._groups = groups.of(wording.notable(judgement))
        alike: dict[tuple[str, Status], list[Case]] = {}
        for case in judgement.having(*Status):
            if case.breach:
                alike.setdefault((case.breach.id, case.status), []).append(case)
        commands, self._causes = breaches.commands_of(judgement), list[Cause]()
        self._seen_in: dict[str, list[Cause]] = {}
        for number, (key, cases) in enumerate(alike.items(), 1):
            seen = [case.breach for case in cases if case.breach]
            self._causes.append(cause := Cause(f"cause-{number}", *key, seen[0].title, breaches.told(cases, commands)))
            for name in (name for breach in seen for name in breach.cells):
                self._seen_in.setdefault(name, []).append(cause)

    def causes_to_tell(self, cell: Cell) -> list[Cause]:
        """In full, in the cell: those that fail the gate, and all of a check, whose verdict they are."""
        return [each for each in self._seen_in.get(cell.id, ()) if each.status in BAD or cell.scenario == CHECK]

    def findings(self, *, stopping: bool) -> list[Cause | groups.Group]:
        """Those that stop the gate, or the others. A cause has the guilty line, so it comes first."""
        causes = [each for each in self._causes if (each.status in BAD) == stopping]
        return [*causes, *(each for each in self._groups if (each.first.status in BAD) == stopping)]

    @staticmethod
    def blocks(group: groups.Group, shown: Evidence) -> Iterator[tuple[str, list[str]]]:
        """The first cell's traces, or else another's, and the last words of a guest that was lost."""
        yield from shown.blocks.items()
        others = ((case.id, Evidence.of(case.cell).blocks) for case in group.others if case.cell and not shown.blocks)
        name, blocks = next((each for each in others if each[1]), ("", {}))
        yield from ((f"{title}, in {name}", lines) for title, lines in blocks.items())
        if group.first.cell and "failure" in group.first.cell.evidence and shown.console:
            yield "the console", shown.console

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
        causes = {each.id: each.anchor for each in self._seen_in.get(cell.id, ())}
        return ChainMap(causes, self.anchors) if causes else self.anchors

    def diagnosis(self, case: Case, shown: Evidence) -> list[Fact]:
        seen = [each.id for each in self._seen_in.get(case.id, ())]
        found = story.diagnosis(case, shown, self.run)
        return [replace(each, cells=seen) if each.name == story.MONITOR else each for each in found]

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
        diagnosis = self.diagnosis(case, shown)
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
