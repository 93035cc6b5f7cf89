"""A run's cases: each cell, by the claims, the baseline and the waivers."""

from collections.abc import Iterator, Mapping, Sequence

from dmagate.gate import causes, criteria, patches, scope
from dmagate.gate.cases import BAD, Case, Judgement, Remark, Status
from dmagate.results.model import (
    CHECK,
    GENERATED,
    JUDGED,
    WHOLE,
    Cell,
    Claims,
    EarlierCell,
    RecordedWaiver,
    Results,
    VariantOutcome,
    Verdict,
)

RunJudgement = Judgement[Results]


def _claimed(cell: Cell, claims: Mapping[str, Claims]) -> list[str]:
    """A protection whose claims are not on record is taken to claim everything."""
    unknown = Claims(weaknesses=[cell.weakness])
    own = claims.get(cell.protection, unknown)
    found = claims.get(cell.mode, unknown) if own.as_found and cell.mode else own
    return list(dict.fromkeys([*own.weaknesses, *found.weaknesses]))


def lacking(cell: Cell) -> dict[str, VariantOutcome]:
    """The variants that did not run for want of a piece of the set-up."""
    return {name: v for name, v in cell.variants.items() if v.lacks and v.verdict is Verdict.INCONCLUSIVE}


def _is_set_up(cell: Cell) -> bool:
    """Its protection was in force, or it needed no guest. A guest that did not boot has read nothing back."""
    if cell.in_force is None and cell.verdict is Verdict.INCONCLUSIVE:
        applying = {name for name, each in cell.variants.items() if each.verdict is not Verdict.NOT_APPLICABLE}
        return bool(applying) and applying == lacking(cell).keys()
    return cell.in_force is not False


def _earlier(cell: Cell, baseline: EarlierCell | None, variant: str) -> Verdict | None:
    if baseline is None:
        return None
    old = baseline if variant == WHOLE else baseline.variants.get(WHOLE) or baseline.variants.get(variant)
    verdict = old.verdict if old else None
    # An exposure under another protection says nothing about this one.
    other_mode = cell.in_force and baseline.mode and baseline.mode != cell.mode
    if verdict is Verdict.EXPOSED and (baseline.in_force is False or other_mode):
        return None
    return verdict if verdict in JUDGED else None


def _targetless(cell: Cell, baseline: EarlierCell | None) -> list[str]:
    """The variants that the baseline has as blocked only because nothing checked that there was a target."""
    unchecked = [name for name, old in baseline.variants.items() if old.unchecked] if baseline else []
    return [name for name, new in cell.variants.items() if new.no_target and name in unchecked]


def loss(cell: Cell, baseline: EarlierCell | None) -> str:
    """What the baseline judged, and is now n/a or gone."""
    if not baseline:
        return ""
    if not cell.variants or WHOLE in (*cell.variants, *baseline.variants):
        lost = cell.verdict is Verdict.NOT_APPLICABLE and any(v.verdict in JUDGED for v in baseline.variants.values())
        return f"the baseline has it as {baseline.verdict}, and now {cell.reason}" if lost else ""
    names: dict[tuple[Verdict, str], list[str]] = {}
    for name, old in baseline.variants.items():
        new = cell.variants.get(name)
        skipped = not new or Verdict.NOT_APPLICABLE in (new.verdict, cell.verdict)
        if old.verdict in JUDGED and skipped and name not in _targetless(cell, baseline):
            why = f"it is n/a: {new.reason or cell.reason}" if new else "the scenario lacks it"
            names.setdefault((old.verdict, why), []).append(name)
    return "; ".join(
        f"the baseline has {', '.join(each)} as {old}, and now {why}" for (old, why), each in names.items()
    )


def changed(cell: Cell, baseline: EarlierCell | None, before: Verdict | None, now: Verdict) -> str:
    """The variants that went from one verdict to another."""
    names = [name for name, v in cell.variants.items() if v.verdict is now and _earlier(cell, baseline, name) is before]
    return ", ".join("the cell" if name in ("", WHOLE) else name for name in names)


def _told(variants: Mapping[str, VariantOutcome]) -> str:
    return f"{', '.join(variants)}: {'; '.join(dict.fromkeys(each.reason for each in variants.values()))}"


def _doubt(cell: Cell, baseline: EarlierCell | None) -> str:
    """Why the cell cannot be judged, other than for a missing piece. An exposure that is tolerated hides none of it."""
    missing = lacking(cell)
    open_ = {name: v for name, v in cell.variants.items() if v.verdict is Verdict.INCONCLUSIVE and name not in missing}
    if cell.verdict is Verdict.INCONCLUSIVE and not (missing and (open_ or _is_set_up(cell))):
        return cell.reason or "it is inconclusive"
    if cell.in_force is False:
        return f"{cell.protection} was not in force"
    if cell.stray_report:
        return "the kernel reported a bug that no trial accounts for"
    if cell.verdict in JUDGED and all(each.verdict is not cell.verdict for each in cell.variants.values()):
        return f"it is {cell.verdict}, and none of its variants is"
    return loss(cell, baseline) or (f"it is inconclusive in {_told(open_)}" if open_ else "")


def _assess(cell: Cell, baseline: EarlierCell | None, *, claimed: bool) -> tuple[Status, str]:
    """All but the variants that lack a piece."""
    if names := changed(cell, baseline, Verdict.BLOCKED, Verdict.EXPOSED):
        return Status.FAILS, f"the baseline has {names} as blocked, and now {cell.reason}"
    if changed(cell, baseline, None, Verdict.EXPOSED) and claimed:
        return Status.FAILS, f"{cell.protection} claims to stop this, and {cell.reason}"
    if doubt := _doubt(cell, baseline):
        return Status.UNJUDGED, doubt
    if cell.verdict is Verdict.NOT_APPLICABLE:
        return Status.SKIPPED, cell.reason
    if names := changed(cell, baseline, Verdict.EXPOSED, Verdict.BLOCKED):
        return Status.IMPROVED, f"the baseline has {names} as exposed, and now it is blocked"
    if cell.verdict is Verdict.EXPOSED:
        return Status.KNOWN if claimed else Status.UNCLAIMED, cell.reason
    return Status.HOLDS, cell.reason


def _by_its_causes(cell: Cell, baseline: EarlierCell | None, found: Sequence[Case]) -> tuple[Status, str]:
    worst = min(found, key=lambda case: list(Status).index(case.status))
    if worst.status is not Status.FAILS and (doubt := _doubt(cell, baseline)):
        return Status.UNJUDGED, doubt
    return worst.status, cell.reason


def _excuses(waiver: RecordedWaiver, cell: Cell, found: Sequence[Case]) -> bool:
    """One for a cause excuses the cell that the cause has exposed. Any other cause in it fails by itself."""
    exposed = {name for name, each in cell.variants.items() if each.verdict is Verdict.EXPOSED}
    if waiver.variants and not exposed <= set(waiver.variants):
        return False
    if waiver.lacks or not waiver.cause:
        return not waiver.lacks
    breaches = (case.breach for case in found if case.breach and case.breach.weakness == cell.weakness)
    may_expose = cell.scenario in waiver.exposes if waiver.shipped else cell.id.startswith(GENERATED)
    return may_expose and any(map(waiver.covers, breaches))


def _case(
    cell: Cell,
    baseline: EarlierCell | None,
    claims: Mapping[str, Claims],
    waivers: Sequence[RecordedWaiver],
    found: Sequence[Case],
) -> Case:
    """`found` has the cases of the causes that were seen in it."""
    status, why = _assess(cell, baseline, claimed=cell.weakness in _claimed(cell, claims))
    whole = sorted((each for each in waivers if _excuses(each, cell, found)), key=lambda each: each.shipped)
    if cell.scenario == CHECK and found:
        status, why = _by_its_causes(cell, baseline, found)
    if status in BAD and whole:
        if not _is_set_up(cell):
            why += "; no waiver covers a failed boot or read-back"
        elif not whole[0].shipped and not (whole[0].cause and _doubt(cell, baseline)):
            status, why = Status.WAIVED, f"{whole[0].reason} ({why})"
        # The user did not ask for this one, so it excuses the broken claim and nothing else.
        elif (rest := _assess(cell, baseline, claimed=False))[0] in BAD:
            status, why = rest
        else:
            excused = whole[0].cause or whole[0].cell
            status, why = Status.WAIVED, f"dmagate's own waiver for {excused}: {whole[0].reason} ({why})"

    missing, excuse = lacking(cell), whole[0].reason if whole and status is Status.WAIVED else ""
    accepted = {
        variant.lacks: waiver.reason
        for variant in missing.values()
        for waiver in waivers
        if variant.lacks in waiver.lacks or not (waiver.lacks or waiver.shipped or waiver.cause)
    }
    if status in BAD or not missing:
        return Case(cell.id, status, why, cell, accepted=accepted, excuse=excuse)
    only_lacks = status is not Status.WAIVED
    if unwaived := {name: each for name, each in missing.items() if each.lacks not in accepted}:
        status, why, only_lacks = Status.UNJUDGED, f"it did not run {_told(unwaived)}", True
    elif only_lacks:
        status, why = Status.WAIVED, f"{'; '.join(dict.fromkeys(accepted.values()))} (it did not run {_told(missing)})"
    return Case(cell.id, status, why, cell, only_lacks=only_lacks, accepted=accepted, excuse=excuse)


def _idle(waivers: Sequence[RecordedWaiver], cases: Sequence[Case], elsewhere: Sequence[str]) -> Iterator[str]:
    for waiver in waivers:
        own = [each for each in cases if each.cell and waiver.matches(each.id) and each.status is not Status.SKIPPED]
        if waiver.cause:
            needed = any(each.breach and waiver.covers(each.breach) for each in cases)
        elif waiver.lacks:
            needed = any(piece in each.accepted for each in own for piece in waiver.lacks)
        else:
            needed = any(each.status not in (Status.HOLDS, Status.IMPROVED, Status.UNCLAIMED) for each in own)
        if waiver.stray:
            yield f"{waiver.title} matches no cell of the catalogue"
        elif own and not needed and not any(map(waiver.matches, elsewhere)):
            yield f"{waiver.title} is not needed by any cell of this run"


def _modes(results: Results) -> Iterator[str]:
    devices: dict[tuple[str, str, str], list[str]] = {}
    for cell in results.cells:
        if cell.mode and cell.protection in results.claims and results.claims[cell.protection].as_found:
            key = cell.protection, cell.mode, ", ".join(_claimed(cell, results.claims))
            devices.setdefault(key, []).append(f"{cell.device} ({cell.iommu})")
    for (protection, mode, claimed), names in devices.items():
        yield f"{protection} found the mode {mode} on {', '.join(dict.fromkeys(names))}, and was held to: {claimed}"


def judge_part(results: Results, cells: Sequence[Cell]) -> RunJudgement:
    """Some cells of a run that goes on, with the causes that were seen in them."""
    ids = {cell.id for cell in cells}
    found = [each for each in results.causes if ids.intersection(each.cells)]
    return judge(results.model_copy(update={"cells": list(cells), "causes": found, "plan": None}))


def judge(results: Results) -> RunJudgement:
    """By the claims and the criteria in the results, and by nothing else."""
    given, elsewhere = criteria.of(results), scope.elsewhere(results)
    earlier = given.baseline.cells if given.baseline else {}
    valid = [waiver for waiver in given.waivers if not waiver.expired(given.day)]
    cells = {cell.id: cell for cell in results.cells}
    found = list(causes.cases(results, given.baseline, valid, lambda cell: _claimed(cell, results.claims)))

    seen: dict[str, list[Case]] = {}
    for case in found:
        for name in case.breach.cells if case.breach else ():
            seen.setdefault(name, []).append(case)
    patterns = [(waiver.pattern.match, waiver) for waiver in valid]

    def case_of(name: str) -> Case:
        if name not in cells:
            return Case(name, Status.UNJUDGED, "it was planned and has no result")
        matching = [waiver for matches, waiver in patterns if matches(name)]
        return _case(cells[name], earlier.get(name), results.claims, matching, seen.get(name, ()))

    cases = (*map(case_of, dict.fromkeys([*results.planned, *cells])), *found)

    notes = [f"{each.title} expired after {each.until}" for each in given.waivers if each.expired(given.day)]
    notes += [*_idle([waiver for waiver in valid if not waiver.shipped], cases, elsewhere), *_modes(results)]
    if shared := [cell for cell in results.cells if cell.shared_from]:
        example = f"{shared[0].id} from {shared[0].shared_from}"
        notes.append(f"{len(shared)} of the cells were judged from the trials of a guest like theirs, as {example}")
    if targetless := [cell.id for cell in results.cells if _targetless(cell, earlier.get(cell.id))]:
        notes.append(
            f"in {len(targetless)} of the cells, such as {targetless[0]}, a variant that the baseline has as blocked "
            "is n/a, since the kernel has no target for it"
        )

    all_skipped = all(cell.verdict is Verdict.NOT_APPLICABLE for cell in results.cells)
    # A cell has variants only if it was taken to apply when the shards were cut.
    applies = not all_skipped or (bool(elsewhere) and not any(cell.variants for cell in results.cells))
    remarks = [*map(Remark, notes), *(scope.of_parts(results) if applies else ())]
    remarks += patches.remarks(results, others_may_run=bool(elsewhere))
    if given.baseline:
        remarks += [r for r in scope.of_baseline(results, given.baseline) if not (all_skipped and r.is_problem)]
    # Another shard's cell that no waiver covers is either judged, or stops the gate there.
    judged_elsewhere = any(not any(w.matches(name) and not w.cause for w in valid) for name in elsewhere)
    if not (all_skipped or judged_elsewhere or any(map(scope.has_judged, results.cells))):
        remarks.append(Remark("no cell was judged", is_problem=True))
    return Judgement(results, cases, tuple(remarks), applies, bool(given.baseline))
