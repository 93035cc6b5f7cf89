"""A plain answer, for each protection of a run, to whether it should take the place of the next weaker one."""

from collections.abc import Iterable, Iterator

from dmagate.gate.cases import Case, Status
from dmagate.gate.rules import RunJudgement
from dmagate.reports.choices import OFF, Choices
from dmagate.reports.topic import Fact, Topic, count, some
from dmagate.results.model import CHECK, Cell


def _weaknesses(cells: Iterable[Cell]) -> str:
    return some(cell.weakness for cell in cells)


def _under(protection: str, cases: Iterable[Case]) -> list[Case]:
    return [case for case in cases if (of := case.cell or case.breach) and of.protection == protection]


def _answer(judgement: RunJudgement, run: Choices, old: str, new: str) -> str:
    found, cost = run.compared(old, new), run.cost(old, new, briefly=True)
    if failing := _under(new, judgement.having(Status.FAILS)):
        return f"no. It fails the gate, by {some((case.name for case in failing), 2)}"
    if found.opened and old != OFF:  # with no IOMMU, the device has no need of such a gap
        return f"no. It opens {some((cell.scenario for cell in found.opened), 3)}, which {old} blocks"
    doubted = {case.id for case in _under(new, judgement.having(Status.UNJUDGED))}
    if doubted := doubted | {cell.id for cell in found.unknown if not found.closed}:
        return f"cannot tell, with {count(len(doubted))} not judged under both"
    if not found.closed:
        return "not for safety. It closes nothing more here" + (f", and runs {cost}" if cost else "")
    waived = {case.id for case in judgement.having(Status.WAIVED)}
    left = [cell for cell in (*found.open, *found.opened) if cell.id not in waived]
    closes = f"{count(len(found.closed))} ({_weaknesses(found.closed)})"
    meant = any(cell.weakness in run.results.claims[new].weaknesses for cell in found.closed)
    text = f"yes. It closes {closes}" if meant else f"not for safety alone. It closes only {closes}, unclaimed"
    text += f", for {cost}" if cost else ""
    text += f"; {_weaknesses(left)} left open" if left else ""
    return text + (f"; {count(len(found.unknown))} not compared" if found.unknown else "")


def of(judgement: RunJudgement, run: Choices) -> Iterator[Topic]:
    results = judgement.results
    if not results.complete or results.shard or all(cell.scenario == CHECK for cell in results.cells):
        return
    if pairs := run.pairs():
        facts = [Fact(f"{new} in place of {old}", _answer(judgement, run, old, new)) for old, new in pairs]
        priced = any(run.cost(*pair) for pair in pairs)
        yield Topic("Should we ship it?" + ("" if priced else " (dmagate bench with this --out adds the costs)"), facts)
