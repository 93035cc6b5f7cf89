"""A run's answer, as the terminal and summary.md give it. Its length does not grow with the run's."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from dmagate.gate.cases import BAD, Case, Exit, Status
from dmagate.gate.rules import RunJudgement
from dmagate.machine.tables import NO_IOMMU, Weakness
from dmagate.reports import changes, leads, pieces, shipping
from dmagate.reports.choices import Choices
from dmagate.reports.topic import Fact, Topic, count, some
from dmagate.reports.wording import heading, label, matrices, remarks, witnesses
from dmagate.results.model import CHECK, JUDGED, Verdict

SCREEN = 40  # lines
MAX_TOLD = 2  # causes, and as many groups of cells
MAX_LISTED = 20  # further ones, in a line each
MAX_KNOWN = 6
MAX_SCENARIO_LINES = 12
MISUSE = "misuse"  # the row for the causes that have no weakness


@dataclass(frozen=True)
class Grid:
    title: str
    headings: Sequence[str]
    rows: Sequence[tuple[Sequence[str], Sequence[tuple[str, Case | None]]]]  # names, then labels with their cases

    @property
    def height(self) -> int:
        return 2 + len(self.rows)


Section = Topic | Grid


def by_scenario(judgement: RunJudgement) -> list[Grid]:
    return [
        Grid(
            f"{matrix.title}, Linux {judgement.results.kernel.title}",
            ["scenario", "weakness", *matrix.protections],
            [(names, [(label(case), case) for case in row]) for names, row in matrix.rows.items()],
        )
        for matrix in matrices(judgement)
    ]


def _rank(case: Case) -> tuple[int, str]:
    """The lowest speaks for all the cases of a weakness under a protection."""
    verdict = case.cell.verdict if case.cell else Verdict.EXPOSED
    if case.status in BAD:
        return (0, "FAIL") if case.status is Status.FAILS else (1, "not judged")
    if verdict is Verdict.EXPOSED:
        return (3, "known gap") if case.is_known else (2, verdict)
    return {Verdict.INCONCLUSIVE: 4, Verdict.BLOCKED: 5}.get(verdict, 6), verdict


def _by_weakness(judgement: RunJudgement) -> Grid:
    found: dict[str, dict[str, list[Case]]] = {weakness: {} for weakness in Weakness}
    for case in judgement.cases:
        if of := case.cell or case.breach:
            row = CHECK if case.cell and case.cell.scenario == CHECK else of.weakness or MISUSE
            found.setdefault(row, {}).setdefault(of.protection, []).append(case)
    cells, rows = judgement.results.cells, []
    protections = list(dict.fromkeys(cell.protection for cell in cells))
    for weakness, cases in found.items():
        worst = [min(cases.get(name, ()), key=_rank, default=None) for name in protections]
        rows += [([weakness], [(_rank(case)[1] if case else "", case) for case in worst])] if cases else []
    iommus = some(cell.iommu for cell in cells if cell.iommu != NO_IOMMU) or NO_IOMMU
    tested = f"{count(len({cell.scenario for cell in cells}), 'scenario')} on {some(cell.device for cell in cells)}"
    tested = tested if judgement.results.complete else f"Only a part of the run: {tested}"
    return Grid(f"{tested}; IOMMU {iommus}; Linux {judgement.results.kernel.title}", ["weakness", *protections], rows)


def _tables(judgement: RunJudgement) -> list[Grid]:
    results = judgement.results
    if len(results.cells) < 2 or (results.complete and len(results.cells) <= MAX_SCENARIO_LINES * len(results.claims)):
        fine = by_scenario(judgement)
        if sum(grid.height + 1 for grid in fine) <= MAX_SCENARIO_LINES:
            return fine
    return [_by_weakness(judgement)]


def _capped(facts: list[Fact], most: int) -> list[Fact]:
    return facts if len(facts) <= most else [*facts[: most - 1], Fact("", f"and {len(facts) - most + 1} more")]


def _stopping(judgement: RunJudgement, run: Choices) -> Iterator[Topic]:
    """Once the gate has failed, a doubt gets only a line. So does a second cause that breaks the same rule."""
    found, told = leads.of(judgement), list[leads.Lead]()
    for lead in found:
        alike = sum(bool(each.rule) == bool(lead.rule) for each in told)
        again = lead.rule and any(each.rule == lead.rule for each in told)
        if lead.first.status is found[0].first.status and alike < MAX_TOLD and not again:
            topic = lead.told(run)
            if lead.first.cell and any(each.first.breach and each.blame.agrees(lead.blame) for each in told):
                traced = list(lead.blame.facts())
                topic = replace(topic, facts=[fact for fact in topic.facts if fact not in traced])
            told.append(lead)
            yield topic
    if rest := [lead.line for lead in found if not any(lead is each for each in told)]:
        yield Topic("And also", _capped(rest, MAX_LISTED))


def _known(judgement: RunJudgement) -> Iterator[Topic]:
    """A line for each waiver, with the causes and cells that it excuses, and for each thing that the baseline has."""
    alike: dict[tuple[Status, str], list[Case]] = {}
    for case in judgement.having(Status.WAIVED, Status.KNOWN):
        if not case.only_lacks and (case.excuse or case.name != CHECK):
            alike.setdefault((case.status, case.excuse or case.name), []).append(case)
    terms = judgement.results.terms
    known_bugs = {waiver.reason for waiver in (terms.waivers if terms else ()) if waiver.shipped}
    bugs, others = list[Fact](), list[Fact]()
    for (status, excuse), cases in alike.items():
        names = [case.name for case in cases if case.cell] or [case.name for case in cases]
        under = some((of.protection for case in cases if (of := case.cell or case.breach)), 4)
        strays = [case.cell.stray_report for case in cases if case.cell and case.cell.stray_report]
        why = "; ".join([cases[0].excuse or cases[0].why, *strays[:1]])
        (bugs if excuse in known_bugs else others).append(Fact(f"{some(names, 2)} {status}", f"{why} (under {under})"))
    facts = [*bugs, *_capped(others, max(MAX_KNOWN - len(bugs), 2))]
    if unclaimed := [case.breach.id for case in judgement.having(Status.UNCLAIMED) if case.breach]:
        facts.append(Fact("causes where nothing is claimed", some(unclaimed, 2)))
    if facts:
        yield Topic("Known findings", facts)


def _stories(judgement: RunJudgement, run: Choices) -> Iterator[Topic]:
    for case in judgement.having(Status.KNOWN, Status.UNCLAIMED, Status.IMPROVED, Status.HOLDS):
        if case.cell:
            facts = [Fact("", case.why), *leads.happened(case.cell, run), *(Fact("", at) for at in witnesses(case))]
            yield Topic(heading(case), facts, blocks=leads.output_of(case.cell))


def _height(section: Section) -> int:
    return 1 + (section.height if isinstance(section, Grid) else len(section.lines))


def sections(judgement: RunJudgement, run: Choices) -> list[Section]:
    found: list[Section] = [*_stopping(judgement, run), *changes.briefly(judgement), *pieces.of(judgement)]
    if judgement.exit is Exit.NOTHING_APPLIES:
        reasons = dict.fromkeys(case.why for case in judgement.cases)
        found += [Topic("Nothing was tested", _capped([Fact("n/a", why) for why in reasons], MAX_LISTED))]
    found += [*_tables(judgement), *_known(judgement)]
    last = list(shipping.of(judgement, run))
    # A run that is small enough has room for the story of each cell.
    if not judgement.having(*BAD) and sum(cell.verdict in JUDGED for cell in judgement.results.cells) < SCREEN:
        stories = list(_stories(judgement, run))
        room = SCREEN - len(remarks(judgement, briefly=True)) - 2
        found += stories if sum(map(_height, (*found, *stories, *last))) <= room else []
    return [*found, *last]
