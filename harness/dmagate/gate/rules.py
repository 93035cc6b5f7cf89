"""The gate's rules. Every command that judges results does it here."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum, StrEnum

from dmagate.gate import scope, terms
from dmagate.results.model import JUDGED, Cell, Claims, EarlierCell, RecordedWaiver, Results, Verdict


class Exit(IntEnum):
    PASSED = 0
    FAILED = 1
    USAGE = 2
    CANNOT_JUDGE = 3
    NOTHING_APPLIES = 4


class Status(StrEnum):
    FAILS = "fails"
    UNJUDGED = "cannot be judged"
    WAIVED = "is waived"
    IMPROVED = "has improved"
    KNOWN = "is exposed in the baseline too"
    UNCLAIMED = "is exposed, and nothing claims it"
    HOLDS = "holds"
    SKIPPED = "does not apply"


BAD = (Status.FAILS, Status.UNJUDGED)


@dataclass(frozen=True)
class Finding:
    id: str
    status: Status
    why: str
    cell: Cell | None  # None if it was planned and has no result


@dataclass(frozen=True)
class Judgement:
    results: Results
    findings: list[Finding]
    exit: Exit
    notes: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)  # why the run as a whole cannot be judged

    def having(self, *statuses: Status) -> list[Finding]:
        return [finding for status in statuses for finding in self.findings if finding.status is status]


def _claimed(cell: Cell, claims: Mapping[str, Claims]) -> list[str]:
    """A protection whose claims are not on record is taken to claim everything."""
    unknown = Claims(weaknesses=[cell.weakness])
    own = claims.get(cell.protection, unknown)
    found = claims.get(cell.mode, unknown) if own.as_found and cell.mode else own
    return list(dict.fromkeys([*own.weaknesses, *found.weaknesses]))


def _verdicts(cell: Cell | EarlierCell) -> dict[str, Verdict]:
    """By variant. A cell whose variants do not account for its verdict is one nameless variant."""
    verdicts = {name: variant.verdict for name, variant in cell.variants.items()}
    return verdicts if cell.verdict in verdicts.values() else {"": cell.verdict}


def _earlier(cell: Cell, baseline: EarlierCell | None, variant: str) -> Verdict | None:
    if baseline is None:
        return None
    verdicts = _verdicts(baseline)
    verdict = verdicts.get(variant, verdicts.get("")) if variant else baseline.verdict
    # An exposure under another protection says nothing about this one.
    other_mode = cell.in_force and baseline.mode and baseline.mode != cell.mode
    if verdict is Verdict.EXPOSED and (baseline.in_force is False or other_mode):
        return None
    return verdict if verdict in JUDGED else None


def _corrected(cell: Cell, baseline: EarlierCell | None) -> list[str]:
    """The variants that the baseline has as blocked only because nothing checked that there was a target."""
    return [
        name
        for name, old in (baseline.variants.items() if baseline else ())
        if old.verdict is Verdict.BLOCKED and old.witnessed is None
        if (new := cell.variants.get(name)) and new.verdict is Verdict.NOT_APPLICABLE and new.no_target
    ]


def loss(cell: Cell, baseline: EarlierCell | None) -> str:
    """What the baseline judged, and this cell did not run."""
    if not baseline:
        return ""
    if not (cell.variants and baseline.variants):
        lost = cell.verdict is Verdict.NOT_APPLICABLE and baseline.verdict in JUDGED
        return f"the baseline has it as {baseline.verdict}, and now {cell.reason}" * lost
    names: dict[tuple[Verdict, str], list[str]] = {}
    for name, old in baseline.variants.items():
        new = cell.variants.get(name)
        skipped = not new or Verdict.NOT_APPLICABLE in (new.verdict, cell.verdict)
        if old.verdict in JUDGED and skipped and name not in _corrected(cell, baseline):
            why = f"it is n/a: {new.reason or cell.reason}" if new else "the scenario lacks it"
            names.setdefault((old.verdict, why), []).append(name)
    return "; ".join(
        f"the baseline has {', '.join(each)} as {old}, and now {why}" for (old, why), each in names.items()
    )


def changed(cell: Cell, baseline: EarlierCell | None, before: Verdict | None, now: Verdict) -> str:
    """The variants that went from one verdict to another."""
    names = [name for name, v in _verdicts(cell).items() if v is now and _earlier(cell, baseline, name) is before]
    return ", ".join(name or "the cell" for name in names)


def _assess(cell: Cell, baseline: EarlierCell | None, *, claimed: bool) -> tuple[Status, str]:
    if names := changed(cell, baseline, Verdict.BLOCKED, Verdict.EXPOSED):
        return Status.FAILS, f"the baseline has {names} as blocked, and now {cell.reason}"
    if changed(cell, baseline, None, Verdict.EXPOSED) and claimed:
        return Status.FAILS, f"{cell.protection} claims to stop this, and {cell.reason}"

    if cell.verdict is Verdict.INCONCLUSIVE:
        return Status.UNJUDGED, cell.reason
    # An exposure that is tolerated must not hide that the wrong thing, or too little, was tested.
    if cell.in_force is False:
        return Status.UNJUDGED, f"{cell.protection} was not in force"
    if lost := loss(cell, baseline):
        return Status.UNJUDGED, lost
    if cell.verdict is Verdict.NOT_APPLICABLE:
        return Status.SKIPPED, cell.reason
    if open_ := {name: each.reason for name, each in cell.variants.items() if each.verdict is Verdict.INCONCLUSIVE}:
        return Status.UNJUDGED, f"it is inconclusive in {', '.join(open_)}: {'; '.join(dict.fromkeys(open_.values()))}"

    if names := changed(cell, baseline, Verdict.EXPOSED, Verdict.BLOCKED):
        return Status.IMPROVED, f"the baseline has {names} as exposed, and now it is blocked"
    if cell.verdict is Verdict.BLOCKED:
        return Status.HOLDS, cell.reason
    return Status.KNOWN if claimed else Status.UNCLAIMED, cell.reason


def _finding(
    cell: Cell, baseline: EarlierCell | None, claims: Mapping[str, Claims], waivers: Sequence[RecordedWaiver]
) -> Finding:
    status, why = _assess(cell, baseline, claimed=cell.weakness in _claimed(cell, claims))
    for waiver in (each for each in waivers if status in BAD and each.matches(cell.id)):
        # A guest that did not boot has read nothing back.
        if cell.in_force is False or (cell.in_force is None and cell.verdict is Verdict.INCONCLUSIVE):
            return Finding(cell.id, status, f"{why}; no waiver covers a failed boot or read-back", cell)
        if not waiver.shipped:
            return Finding(cell.id, Status.WAIVED, f"{waiver.reason} ({why})", cell)
        # The user did not ask for this one, so it excuses the broken claim and nothing else.
        rest = Finding(cell.id, *_assess(cell, baseline, claimed=False), cell)
        if rest.status in BAD:
            return rest
        return Finding(cell.id, Status.WAIVED, f"dmagate's own waiver for {waiver.cell}: {waiver.reason} ({why})", cell)
    return Finding(cell.id, status, why, cell)


def _idle(waivers: Sequence[RecordedWaiver], findings: Sequence[Finding], elsewhere: Sequence[str]) -> Iterator[str]:
    for waiver in waivers:
        statuses = {each.status for each in findings if waiver.matches(each.id)} - {Status.SKIPPED}
        needless = statuses and statuses <= {Status.HOLDS, Status.IMPROVED, Status.UNCLAIMED}
        if waiver.stray:
            yield f"the waiver for {waiver.cell} matches no cell of the catalogue"
        elif needless and not any(map(waiver.matches, elsewhere)):
            yield f"the waiver for {waiver.cell} is not needed by any cell of this run"


def _modes(results: Results) -> Iterator[str]:
    devices: dict[tuple[str, str, str], list[str]] = {}
    for cell in results.cells:
        if cell.mode and cell.protection in results.claims and results.claims[cell.protection].as_found:
            key = cell.protection, cell.mode, ", ".join(_claimed(cell, results.claims))
            devices.setdefault(key, []).append(f"{cell.device} ({cell.iommu})")
    for (protection, mode, claimed), names in devices.items():
        yield f"{protection} found the mode {mode} on {', '.join(dict.fromkeys(names))}, and was held to: {claimed}"


def judge(results: Results) -> Judgement:
    """By the claims and the terms in the results, and by nothing else."""
    agreed, elsewhere = terms.of(results), scope.elsewhere(results)
    earlier = agreed.baseline.cells if agreed.baseline else {}
    valid = [waiver for waiver in agreed.waivers if not waiver.expired(agreed.day)]
    cells = {cell.id: cell for cell in results.cells}
    findings = [
        _finding(cells[name], earlier.get(name), results.claims, valid)
        if name in cells
        else Finding(name, Status.UNJUDGED, "it was planned and has no result", None)
        for name in dict.fromkeys([*results.planned, *cells])
    ]

    notes = [f"the waiver for {w.cell} expired after {w.until}" for w in agreed.waivers if w.expired(agreed.day)]
    notes += [*_idle([waiver for waiver in valid if not waiver.shipped], findings, elsewhere), *_modes(results)]
    if corrected := [cell.id for cell in results.cells if _corrected(cell, earlier.get(cell.id))]:
        notes.append(
            f"in {len(corrected)} of the cells, such as {corrected[0]}, a variant that the baseline has as blocked "
            "is n/a, since the kernel has no target for it"
        )

    # A cell has variants only if it was taken to apply when the shards were cut.
    empty_shard = bool(elsewhere) and not any(cell.variants for cell in results.cells)
    all_skipped = all(cell.verdict is Verdict.NOT_APPLICABLE for cell in results.cells)
    remarks = list(scope.of_parts(results)) if not all_skipped or empty_shard else []
    if agreed.baseline:
        remarks += [
            each for each in scope.of_baseline(results, agreed.baseline) if not (all_skipped and each.is_problem)
        ]
    notes += [each.text for each in remarks if not each.is_problem]
    problems = [each.text for each in remarks if each.is_problem]
    # Another shard's cell that no waiver covers is either judged, or stops the gate there.
    judged_elsewhere = any(not any(waiver.matches(name) for waiver in valid) for name in elsewhere)
    if not (all_skipped or judged_elsewhere or any(cell.verdict in JUDGED for cell in results.cells)):
        problems.append("no cell was judged")
    if not results.complete:
        problems.append("the results are incomplete")

    statuses = {finding.status for finding in findings}
    if Status.FAILS in statuses:
        code = Exit.FAILED
    elif Status.UNJUDGED in statuses or problems:
        code = Exit.CANNOT_JUDGE
    elif all_skipped and not empty_shard:
        code = Exit.NOTHING_APPLIES
    else:
        code = Exit.PASSED
    return Judgement(results, findings, code, notes, problems)
