"""What every report says in the same words."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from dmagate.gate.cases import BAD, Case, Exit, Judgement, Status
from dmagate.gate.rules import RunJudgement
from dmagate.reports import breaches, coverage, story
from dmagate.reports.choices import Choices
from dmagate.reports.evidence import Evidence
from dmagate.results.model import JUDGED, Cell, Results, Verdict

OUTCOMES = {
    Exit.PASSED: "The gate passed",
    Exit.FAILED: "The gate failed",
    Exit.CANNOT_JUDGE: "The gate could not judge",
    Exit.NOTHING_APPLIES: "No cell applies",
}
NOTABLE = (Status.FAILS, Status.UNJUDGED, Status.WAIVED, Status.IMPROVED)
MAX_NOTES, MAX_PROBLEMS = 6, 20


def plain(text: object, keep: str = "") -> str:
    """Spell out the characters that could steer a terminal, end a line or break XML."""
    if (whole := str(text)).isprintable():
        return whole
    return "".join(c if c.isprintable() or c in keep else c.encode("unicode_escape").decode() for c in whole)


def summary(judgement: RunJudgement) -> str:
    verdicts = Counter(cell.verdict for cell in judgement.results.cells)
    statuses = Counter(case.status for case in judgement.cases if not case.breach)
    counts = ", ".join(f"{verdicts[verdict]} {verdict}" for verdict in Verdict)
    extras = {
        "failing": statuses[Status.FAILS],
        "not judged": statuses[Status.UNJUDGED],
        "waived": statuses[Status.WAIVED],
        "improved": statuses[Status.IMPROVED],
        "exposed as in the baseline": statuses[Status.KNOWN],
        "exposed where nothing is claimed": statuses[Status.UNCLAIMED],
    }
    details = ", ".join(f"{count} {what}" for what, count in extras.items() if count)
    counts += f" ({details})" if details else ""
    return f"{OUTCOMES[judgement.exit]}: {counts}. {_variants(judgement)}.{_causes(judgement)}"


def _causes(judgement: RunJudgement) -> str:
    found = {each.id for each in judgement.results.causes}
    failing = {case.breach.id for case in judgement.having(Status.FAILS) if case.breach}
    return f" Causes: {len(failing)} failing, {len(found - failing)} accepted." if found else ""


def _variants(judgement: RunJudgement) -> str:
    verdicts = Counter(each.verdict for cell in judgement.results.cells for each in cell.variants.values())
    waived = sum(
        each.verdict is Verdict.INCONCLUSIVE and (case.status is Status.WAIVED or each.lacks in case.accepted)
        for case in judgement.cases
        if case.cell and (case.status is Status.WAIVED or case.accepted)
        for each in case.cell.variants.values()
    )
    text = f"Variants: {sum(verdicts[each] for each in JUDGED)} of {verdicts.total()} judged, "
    text += f"{verdicts[Verdict.NOT_APPLICABLE]} n/a, {verdicts[Verdict.INCONCLUSIVE]} not run or inconclusive"
    return f"{text} ({waived} waived)" if waived else text


def notable(judgement: RunJudgement) -> list[Case]:
    """Those whose story is told unasked. A missing piece is told once, and not for each cell."""
    return [case for case in judgement.having(*NOTABLE) if not case.only_lacks and not case.breach]


def heading(case: Case) -> str:
    return plain(f"{case.id} {case.status}" + (f" (weakness: {case.cell.weakness})" if case.cell else ""))


def describe(case: Case, run: Choices | None = None) -> list[str]:
    """The cell, its weakness, why, where to look, what happened, and what to do."""
    if case.breach:
        return [plain(line) for line in breaches.told([case], {}).text]
    lines = [heading(case), case.why]
    if not (cell := case.cell):
        return [plain(line) for line in lines]
    shown = Evidence.of(cell)
    lines += map(str, story.diagnosis(case, shown, run))
    if run and (remedy := run.remedy(cell)):
        lines += [f"cost: {cost}" for cost in [run.cost(cell.protection, remedy.protection, cell.device)] if cost]
    if case.status in BAD and shown.command:
        lines.append(f"repeat: {shown.command}")
    if cell.verdict is not Verdict.BLOCKED or cell.stray_report or shown.output:
        for title, block in shown.blocks.items():
            lines += [f"{title}:", *(f"| {line}" for line in block)]
    if cell.verdict is Verdict.INCONCLUSIVE and "failure" in cell.evidence:
        lines += [f"| {line}" for line in shown.console]
    return [plain(line) for line in lines]


def witnesses(case: Case) -> list[str]:
    """The witness of each blocked variant. Those that are alike share a line."""
    alike: dict[str, list[str]] = {}
    for name, witness in story.witnesses(case.cell).items() if case.cell else ():
        alike.setdefault(witness, []).append(name)
    return [plain(f"blocked {', '.join(names)}: {witness}") for witness, names in alike.items()]


def remarks(judgement: Judgement[Any], keep: str = "", *, briefly: bool = False) -> list[str]:
    """What holds for the whole, with the reasons for exit 3 last."""
    notes = judgement.notes
    cells = judgement.results.cells if isinstance(judgement.results, Results) else []
    if shown := [bool(v.witnessed) for cell in cells for v in cell.variants.values() if v.verdict is Verdict.BLOCKED]:
        notes.append(f"{sum(shown)} of {len(shown)} blocked variants are witnessed")
    lines = []
    for kind, texts, most in (("Note", notes, MAX_NOTES), ("Cannot judge", judgement.problems, MAX_PROBLEMS)):
        if briefly and len(texts) > most:
            texts = [*texts[: most - 1], f"and {len(texts) - most + 1} more"]
        lines += [f"{kind}: {text}" for text in texts]
    ran = coverage.line(judgement.results) if isinstance(judgement.results, Results) else []
    return [plain(line, keep) for line in (*ran, *lines)]


def label(case: Case | None) -> str:
    if case is None or case.cell is None:
        return ""
    marks = {Status.FAILS: " FAIL", Status.WAIVED: " (waived)", Status.IMPROVED: " (improved)"}
    if case.cell.verdict is not Verdict.INCONCLUSIVE:
        marks[Status.UNJUDGED] = " (not judged)"
    return f"{case.cell.verdict}{marks.get(case.status, '')}"


@dataclass(frozen=True)
class Matrix:
    """The cells of one device behind one IOMMU, with those under `off` beside them."""

    title: str
    protections: list[str]
    rows: dict[tuple[str, str], list[Case | None]]  # by scenario and weakness


def matrices(judgement: RunJudgement) -> list[Matrix]:
    by_device: dict[str, list[tuple[Cell, Case]]] = {}
    for case in judgement.cases:
        if case.cell:
            by_device.setdefault(case.cell.device, []).append((case.cell, case))
    found = []
    for device, done in by_device.items():
        for iommu in dict.fromkeys(cell.iommu for cell, _ in done if cell.iommu != "none") or ["none"]:
            here = {(c.scenario, c.weakness, c.protection): case for c, case in done if c.iommu in (iommu, "none")}
            protections = list(dict.fromkeys(key[2] for key in here))
            rows = {key[:2]: [here.get((*key[:2], protection)) for protection in protections] for key in here}
            found.append(Matrix(f"{device}, IOMMU {iommu}", protections, rows))
    return found
