"""A run against its baseline, as a diff."""

from collections.abc import Iterator, Sequence

from dmagate.gate.cases import Case
from dmagate.gate.causes import is_new
from dmagate.gate.rules import RunJudgement, changed, loss
from dmagate.gate.scope import PARTS, has_judged
from dmagate.reports.topic import Fact, Topic, count, some
from dmagate.results.model import JUDGED, Baseline, EarlierCell, KernelId, Results, Verdict

WORSE, BETTER, SAME, LOST, OTHER = "worse", "better", "the same", "no longer judged", "changed otherwise"
NEW = "new causes"


def _kernel(kernel: KernelId | None) -> str:
    return f"Linux {kernel.release} (image {kernel.sha256[:12]})" if kernel else "a kernel that is not on record"


def _change(case: Case, old: EarlierCell) -> tuple[str, str]:
    """Its kind, and what to say of it. A waiver changes what the gate does, and not what happened."""
    if not (cell := case.cell):
        return LOST if has_judged(old) else OTHER, f"{old.verdict} to no result"
    move = f"{old.verdict} to {cell.verdict}"
    if names := changed(cell, old, Verdict.BLOCKED, Verdict.EXPOSED):
        return WORSE, move if old.verdict is Verdict.BLOCKED else f"{names}: blocked to exposed"
    if (old.verdict, cell.verdict) == (Verdict.BLOCKED, Verdict.EXPOSED):
        return WORSE, f"{move}, in a new variant"
    doubtful = [name for name, each in cell.variants.items() if each.verdict is Verdict.INCONCLUSIVE]
    doubtful = [name for name in doubtful if name in old.variants and old.variants[name].verdict in JUDGED]
    if has_judged(old) and (not has_judged(cell) or doubtful or loss(cell, old)):
        return LOST, "not in force" if cell.in_force is False else "in part" if has_judged(cell) else move
    if has_judged(cell) and (names := changed(cell, old, Verdict.EXPOSED, Verdict.BLOCKED)):
        return BETTER, move if cell.verdict is Verdict.BLOCKED else f"{names}: exposed to blocked"
    if old.verdict is cell.verdict and has_judged(old) == has_judged(cell):
        return SAME, ""
    return OTHER, move


def _only(name: str, number: int, ids: Sequence[str], others: Sequence[str]) -> Iterator[Fact]:
    """Cells that one plan alone has, by the parts that the other lacks."""

    def parts(cell: str) -> list[str]:
        return [f"{kind} {part}" for kind, part in zip(("scenario", *PARTS), cell.rsplit(".", 3), strict=False)]

    known = {"IOMMU none", *(part for cell in others for part in parts(cell))}
    lacking = {cell: [part for part in parts(cell) if part not in known] for cell in ids}
    names = [*sorted(part for found in lacking.values() for part in found), *(c for c in ids if not lacking[c])]
    if number:
        yield Fact(name, f"{count(number)}: {some(ids if len(ids) <= 3 else names, 12) or 'not on record'}")


def _plans(results: Results, baseline: Baseline) -> Iterator[Fact]:
    ours, theirs = results.whole_plan, [*baseline.cells, *baseline.left_out_ids]
    added = [name for name in ours if name not in baseline.cells]
    yield from _only("only in this run", len(added), added, theirs)
    yield from _only("only in the baseline", baseline.left_out, baseline.left_out_ids, ours)
    for name, now in results.settings.items():
        if (then := baseline.settings.get(name, now)) != now:
            yield Fact(name, f"{then or 'none'} in the baseline, {now or 'none'} now")


def _kinds(judgement: RunJudgement, baseline: Baseline) -> dict[str, dict[str, str]]:
    """The worst first. Each has what to say of its cases, by their ids."""
    kinds: dict[str, dict[str, str]] = {kind: {} for kind in (WORSE, NEW, LOST, BETTER, OTHER, SAME)}
    for case in judgement.cases:
        if old := baseline.cells.get(case.id):
            kind, how = _change(case, old)
            kinds[kind][case.id] = how
        elif case.breach and is_new(case.breach, baseline):
            kinds[NEW][case.id] = case.breach.id
    return kinds


def _baseline(judgement: RunJudgement) -> Baseline | None:
    return judgement.results.terms.baseline if judgement.results.terms else None


def worse(judgement: RunJudgement) -> set[str]:
    """The ids of such cases."""
    kinds = _kinds(judgement, baseline) if (baseline := _baseline(judgement)) else {}
    return {name for kind in (WORSE, NEW, LOST) for name in kinds.get(kind, ())}


def of(judgement: RunJudgement, most: int = 10) -> Iterator[Topic]:
    results, facts = judgement.results, []
    if not (baseline := _baseline(judgement)):
        return
    for kind, cells in _kinds(judgement, baseline).items():
        if cells and kind == NEW:
            facts.append(Fact(kind, some(cells.values(), most)))
        elif cells and kind != SAME:
            named = some((f"{name} ({how})" for name, how in cells.items()), most, "; ")
            facts.append(Fact(kind, f"{count(len(cells))}: {named}", list(cells)))
        elif kind in (WORSE, BETTER, SAME):
            facts.append(Fact(kind, count(len(cells))))
    facts += [
        Fact("baseline", _kernel(baseline.kernel)),
        Fact("this run", _kernel(results.kernel) + (", the same image" if baseline.kernel == results.kernel else "")),
    ]
    plans = list(_plans(results, baseline)) or [Fact("plans", "the same cells and settings")]
    yield Topic("Against the baseline", facts + plans)


def briefly(judgement: RunJudgement) -> Iterator[Topic]:
    """What has not changed shares a line, as do the differences between the two runs."""
    for topic in of(judgement, most=3):
        moved = [fact for fact in topic.facts if fact.cells or fact.name == NEW]
        counts = [fact for fact in topic.facts if fact not in moved and fact.name in (WORSE, BETTER, SAME)]
        rest = [each for each in topic.facts if each not in moved + counts and each.name not in ("this run", "plans")]
        yield Topic(topic.title, [*moved, *(Fact("", "; ".join(map(str, facts))) for facts in (counts, rest))])
