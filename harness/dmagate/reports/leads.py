"""What stops the gate, in the order in which to read it: each with its guilty line, a short trace and the next step."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from dmagate.gate.cases import BAD, Case, Status
from dmagate.gate.rules import RunJudgement
from dmagate.reports import breaches, changes, groups, story
from dmagate.reports.blame import WHICH_RAN, Blame
from dmagate.reports.choices import Choices
from dmagate.reports.evidence import Evidence
from dmagate.reports.topic import Fact, Topic, count, some
from dmagate.reports.wording import heading, notable
from dmagate.results.model import Cell, Verdict

MAX_NAMED = 3


@dataclass(frozen=True)
class Lead:
    """A cause of the monitor's, or cells that look to have one cause."""

    first: Case
    others: Sequence[Case]
    shared: str = ""

    @property
    def title(self) -> str:
        if not (breach := self.first.breach):
            return heading(self.first)
        weakness = f" (weakness: {breach.weakness})" if breach.weakness else ""
        return f"The cause {breach.id} {self.first.status}{weakness}"

    @property
    def rule(self) -> str:
        return self.first.breach.rule if self.first.breach else ""

    @property
    def blame(self) -> Blame:
        """From another of them, if the first has no trace."""
        blames = (Blame(case) for case in (self.first, *self.others))
        return next((each for each in blames if any(each.facts())), Blame(self.first))

    @property
    def line(self) -> Fact:
        stray = self.first.cell.stray_report if self.first.cell else ""
        why = self.first.why + (f": {stray}" if stray not in self.first.why else "")
        return Fact(self.title, why + (f"; and {len(self.others)} more like it" if self.others else ""))

    def told(self, run: Choices) -> Topic:
        facts = [Fact("", self.first.why), *self.blame.facts()]
        if self.first.breach:
            return Topic(self.title, [*facts, *self._of_cause(run)])
        rest = []
        if self.others:
            names = some((each.id for each in self.others), MAX_NAMED)
            rest.append(Fact(f"{count(len(self.others), 'more cell')} {self.shared}", names))
        if not (cell := self.first.cell):
            return Topic(self.title, facts + rest)
        shown = Evidence.of(cell)
        place = next((at for at, fact in enumerate(facts, 1) if fact.name == WHICH_RAN), len(facts))
        facts[place:place] = happened(cell, run)  # the less likely traces follow it
        facts += rest
        if self.first.status is Status.FAILS:
            facts += story.where_to_look(cell, shown)
        facts += [Fact("repeat", shown.command)] if shown.command else []
        return Topic(self.title, facts, blocks=output_of(cell))

    def _of_cause(self, run: Choices) -> Iterator[Fact]:
        found = [case.breach for case in (self.first, *self.others) if case.breach]
        breach, names = found[0], dict.fromkeys(name for each in found for name in each.cells)
        cells = [cell for cell in run.results.cells if cell.id in names]
        cells.sort(key=lambda cell: (cell.weakness != breach.weakness, cell.verdict is not Verdict.EXPOSED))
        yield from (Fact(name, text) for name, text in (("detail", breach.detail), ("proof", breach.proof)) if text)
        yield Fact("seen", f"{count(sum(each.count for each in found), 'time')}, in {some(names, MAX_NAMED)}")
        for cell in cells[:1]:
            if cell.guards and cell.weakness == breach.weakness:
                yield Fact(story.LOOK_AT, " ".join(story.files(cell, Evidence.of(cell))))
            if command := Evidence.of(cell, "command").command:
                yield Fact("repeat", command)
                yield from breaches.shortest_way(next(each for each in found if cell.id in each.cells), command)
        yield Fact("or waive it", f"cause = {json.dumps(breach.id)}")


def happened(cell: Cell, run: Choices) -> Iterator[Fact]:
    yield from (Fact(name, text) for name, text in story.of(cell))
    yield from story.remedy(cell, run)


def output_of(cell: Cell) -> dict[str, list[str]]:
    """What the user's command printed, and the last words of a guest that was lost."""
    shown = Evidence.of(cell, "output", "console")
    lost = cell.verdict is Verdict.INCONCLUSIVE and "failure" in cell.evidence
    blocks = {"the command's output": shown.output, "the console": shown.console if lost else []}
    return {title: lines for title, lines in blocks.items() if lines}


def of(judgement: RunJudgement) -> list[Lead]:
    """Failures come before doubts, what got worse before the rest, and causes before cells."""
    causes = breaches.alike(judgement, Status.FAILS)
    causes.sort(key=lambda cases: -sum(case.breach.count for case in cases if case.breach))
    found = [Lead(first, others) for first, *others in causes]
    found.sort(key=lambda lead: not lead.blame.frames)
    worse = changes.worse(judgement)
    cells = sorted((case for case in notable(judgement) if case.status in BAD), key=lambda case: case.id not in worse)
    found += [Lead(group.first, group.others, group.shared) for group in groups.of(cells)]

    def rank(lead: Lead) -> tuple[bool, ...]:
        first, is_worse = lead.first, any(case.id in worse for case in (lead.first, *lead.others))
        return first.status is not Status.FAILS, not is_worse, not first.breach, not (first.breach or first.cell)

    return sorted(found, key=rank)
