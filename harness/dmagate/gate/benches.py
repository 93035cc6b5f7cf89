"""A bench's cases: each counted figure, its own or its baseline's."""

from collections.abc import Iterator, Mapping, Sequence

from dmagate.bench.growth import has_grown, noise_of
from dmagate.bench.plan import workload_of
from dmagate.bench.rows import Bench, Row
from dmagate.gate.cases import Case, Judgement, Remark, Status


def _case(row: Row, status: Status, state: str) -> Case:
    parts = row.workload, row.protection, row.device
    return Case(".".join((*parts, row.metric)), status, f"{', '.join(parts)}: {row.metric} {state}")


def _cases(bench: Bench, baseline: Bench | None, margin: float) -> Iterator[Case]:
    before = baseline.counted if baseline else {}
    for key, row in bench.counted.items():
        if (old := before.pop(key, None)) and has_grown(old, row, margin / 100):
            noise = f", beyond its noise of {noise_of(old):.3g}" if noise_of(old) else ""
            yield _case(row, Status.FAILS, f"has grown from {old.value:g} to {row.value:g}{noise}")
        elif baseline and not old:
            yield _case(row, Status.UNJUDGED, "is not in the baseline")
        else:
            yield _case(row, Status.HOLDS, f"is {row.value:g} {row.unit}")
    yield from (_case(row, Status.UNJUDGED, "was not measured") for row in before.values())


def _problems(bench: Bench, baseline: Bench | None, named: Mapping[str, Sequence[str]]) -> Iterator[str]:
    yield from (f"not measured: {problem}" for problem in bench.problems)
    measured = {
        "workload": {workload_of(row) for row in bench.rows},
        "protection": {row.protection for row in bench.rows},
        "device": {row.device for row in bench.rows} - {"none"},  # dmapool's test takes no device
    }
    for kind, names in named.items():
        absent = [name for name in names if measured[kind] and name not in measured[kind]]
        yield from (f"the {kind} {name} was asked for, and has no figure" for name in absent)
    if baseline:
        before, now = baseline.counted.keys(), bench.counted.keys()
        if lost := sorted(before - now):
            yield f"{len(lost)} of the baseline's figures were not measured, such as {', '.join(lost[0])}"
        if bench.rows and not before & now:
            yield "the baseline has none of these counted figures"
        elif new := sorted(now - before):
            yield f"the baseline lacks {len(new)} of the counted figures, such as {', '.join(new[0])}"


def judge(
    bench: Bench, baseline: Bench | None, margin: float, named: Mapping[str, Sequence[str]], left_out: int = 0
) -> Judgement[Bench]:
    """The baseline has only the figures that were asked for, and had `left_out` more. `margin` is in percent."""
    notes = [f"n/a: {reason}" for reason in bench.skipped]
    if baseline:
        notes.append(f"a figure may grow by {margin:g}%")
        if noisy := sum(bool(noise_of(row)) for row in baseline.counted.values()):
            notes[-1] += f"; for the {noisy} that do not repeat, that is on top of their noise"
        if left_out:
            notes.append(f"the bench left out {left_out} of the baseline's {left_out + len(baseline.rows)} figures")
    remarks = *map(Remark, notes), *(Remark(text, is_problem=True) for text in _problems(bench, baseline, named))
    return Judgement(bench, tuple(_cases(bench, baseline, margin)), remarks, bool(bench.rows), bool(baseline))
