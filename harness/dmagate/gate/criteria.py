"""Draws up what results are judged against, in the form in which results.json keeps it."""

from collections.abc import Sequence
from datetime import UTC, date, datetime
from pathlib import Path

from dmagate.errors import UsageError
from dmagate.gate.scope import has_judged
from dmagate.results.model import Baseline, Cell, Criteria, EarlierCell, EarlierVariant, RecordedWaiver, Results


def _earlier(cell: Cell) -> EarlierCell:
    kept = set(EarlierVariant.model_fields)
    variants = {name: EarlierVariant(**each.model_dump(include=kept)) for name, each in cell.variants.items()}
    return EarlierCell(verdict=cell.verdict, mode=cell.mode, in_force=cell.in_force, variants=variants)


def require_comparable(baseline: Results, architecture: str) -> None:
    if (theirs := baseline.kernel.architecture) != architecture:
        raise UsageError(f"the baseline is of a kernel for {theirs}, and cannot judge one for {architecture}")


def _digest(baseline: Results, results: Results) -> Baseline:
    planned = set(results.whole_plan)
    others = [cell for cell in baseline.cells if cell.id not in planned]
    return Baseline(
        complete=baseline.complete,
        cells={cell.id: _earlier(cell) for cell in baseline.cells if cell.id in planned},
        left_out=len(others),
        left_out_judged=sum(map(has_judged, others)),
        left_out_ids=[cell.id for cell in others],
        causes=[each.key for each in baseline.causes] if baseline.grouped else None,
        kernel=baseline.kernel,
        settings=baseline.settings,
    )


def of(
    results: Results,
    baseline: Results | None = None,
    waivers: Sequence[RecordedWaiver] | None = None,
    today: date | None = None,
) -> Criteria:
    """The criteria that the results remember, with what is given in its place. Shipped waivers stay."""
    today = today or datetime.now(UTC).date()
    criteria = results.terms.model_copy() if results.terms else Criteria(day=today)
    if baseline:
        require_comparable(baseline, results.kernel.architecture)
        criteria.baseline = _digest(baseline, results)
    if waivers is not None:
        criteria.day, criteria.waivers = today, [*waivers, *(waiver for waiver in criteria.waivers if waiver.shipped)]
    return criteria


def shared(parts: Sequence[tuple[Path, Results]], replaced: Sequence[str]) -> Criteria:
    """The criteria of shards. They have to agree, except in what is about to be replaced."""
    (first_path, first), *others = found = [(path, of(part)) for path, part in parts]
    for path, criteria in others:
        for name in ("baseline", "waivers"):
            if name not in replaced and getattr(criteria, name) != getattr(first, name):
                raise UsageError(f"{path} and {first_path} differ in their {name}; give --{name} or --afresh")
    return first.model_copy(update={"day": max(criteria.day for _, criteria in found)})
