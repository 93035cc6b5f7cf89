"""What every report says in the same words."""

from collections import Counter
from dataclasses import dataclass

from dmagate.gate.rules import BAD, Exit, Finding, Judgement, Status
from dmagate.reports import story
from dmagate.reports.choices import Choices
from dmagate.reports.evidence import Evidence
from dmagate.results.model import Cell, Verdict

KEPT_MAPPED = (
    "The driver keeps its receive pages mapped, as page_pool does, so there is no unmap to enforce. "
    "To accept that, copy this run's results.json and give the copy to --baseline."
)
OUTCOMES = {
    Exit.PASSED: "The gate passed",
    Exit.FAILED: "The gate failed",
    Exit.CANNOT_JUDGE: "The gate could not judge",
    Exit.NOTHING_APPLIES: "No cell applies",
}
NOTABLE = (Status.FAILS, Status.UNJUDGED, Status.WAIVED, Status.IMPROVED)


def plain(text: object, keep: str = "") -> str:
    """Spell out the characters that could steer a terminal, end a line or break XML."""
    if (whole := str(text)).isprintable():
        return whole
    return "".join(c if c.isprintable() or c in keep else c.encode("unicode_escape").decode() for c in whole)


def summary(judgement: Judgement) -> str:
    verdicts = Counter(cell.verdict for cell in judgement.results.cells)
    statuses = Counter(finding.status for finding in judgement.findings)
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
    return f"{OUTCOMES[judgement.exit]}: {counts}" + (f" ({details})." if details else ".")


def heading(finding: Finding) -> str:
    return plain(f"{finding.id} {finding.status}" + (f" (weakness: {finding.cell.weakness})" if finding.cell else ""))


def _kept_mapped(cell: Cell) -> bool:
    """A packet that the stack already holds was changed through a mapping that is still in the IOMMU's tables."""
    return cell.weakness == "window" and cell.scenario.startswith("firewall.") and "mapping: live)" in cell.reason


def describe(finding: Finding, run: Choices | None = None) -> list[str]:
    """The cell, its weakness, why, where to look, what happened, and what to do."""
    lines = [heading(finding), finding.why]
    if not (cell := finding.cell):
        return [plain(line) for line in lines]
    shown = Evidence.of(cell)
    if finding.status is Status.FAILS and cell.guards:
        lines.append(f"look at: {' '.join(cell.guards)}")
    lines += [f"{name}: {text}" for name, text in story.of(cell)]
    if finding.status is Status.FAILS and _kept_mapped(cell):
        lines.append(KEPT_MAPPED)
    if run and cell.verdict is Verdict.BLOCKED and (twin := run.unprotected(cell)):
        lines.append(f"under off: {twin.id} {story.under_off(twin)}")
    if run and (remedy := run.remedy(cell)):
        lines.append(f"blocked by: {run.selection(remedy.protection)}; see {remedy.id}")
        lines += [f"cost: {cost}" for cost in [run.cost(cell.protection, remedy.protection, cell.device)] if cost]
    if finding.status in BAD and shown.command:
        lines.append(f"repeat: {shown.command}")
    if cell.verdict is not Verdict.BLOCKED:
        for title, block in shown.blocks.items():
            lines += [f"{title}:", *(f"| {line}" for line in block)]
    if cell.verdict is Verdict.INCONCLUSIVE and "failure" in cell.evidence:
        lines += [f"| {line}" for line in shown.console]
    return [plain(line) for line in lines]


def witnesses(finding: Finding) -> list[str]:
    """What vouches for each blocked variant. Those that are alike share a line."""
    alike: dict[str, list[str]] = {}
    for name, witness in story.witnesses(finding.cell).items() if finding.cell else ():
        alike.setdefault(witness, []).append(name)
    return [plain(f"blocked {', '.join(names)}: {witness}") for witness, names in alike.items()]


def remarks(judgement: Judgement) -> list[str]:
    """What holds for the run as a whole, with the reasons for exit 3 last."""
    blocked = Counter(state for cell in judgement.results.cells for state in story.witnessed(cell).values())
    count = f"{blocked[True]} of {blocked.total()} blocked variants are witnessed"
    count += f"; {blocked[None]} have no witness on record" * bool(blocked[None])
    notes = [f"Note: {note}" for note in (*judgement.notes, *[count] * bool(blocked))]
    return [plain(line) for line in (*notes, *(f"Cannot judge: {problem}" for problem in judgement.problems))]


def label(finding: Finding | None) -> str:
    if finding is None or finding.cell is None:
        return ""
    marks = {Status.FAILS: " FAIL", Status.WAIVED: " (waived)", Status.IMPROVED: " (improved)"}
    if finding.cell.verdict is not Verdict.INCONCLUSIVE:
        marks[Status.UNJUDGED] = " (not judged)"
    return f"{finding.cell.verdict}{marks.get(finding.status, '')}"


@dataclass(frozen=True)
class Matrix:
    """The cells of one device behind one IOMMU, with those under `off` beside them."""

    title: str
    protections: list[str]
    rows: dict[tuple[str, str], list[Finding | None]]  # by scenario and weakness


def matrices(judgement: Judgement) -> list[Matrix]:
    done = [(finding.cell, finding) for finding in judgement.findings if finding.cell]
    found = []
    for device in dict.fromkeys(cell.device for cell, _ in done):
        iommus = dict.fromkeys(cell.iommu for cell, _ in done if cell.device == device and cell.iommu != "none")
        for iommu in iommus or ["none"]:
            here = {
                (cell.scenario, cell.weakness, cell.protection): finding
                for cell, finding in done
                if cell.device == device and cell.iommu in (iommu, "none")
            }
            protections = list(dict.fromkeys(key[2] for key in here))
            rows = {key[:2]: [here.get((*key[:2], protection)) for protection in protections] for key in here}
            found.append(Matrix(f"{device}, IOMMU {iommu}", protections, rows))
    return found
