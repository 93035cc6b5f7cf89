"""The score, as lines and as JSON."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path

from dmagate.host.files import write_atomically
from mutants.judging import FIRST_LINES, Fate, Outcome
from mutants.naming import in_map_path
from mutants.regressions import HALVES

FILE = "mutants.json"


def scores(outcomes: Sequence[Outcome]) -> dict[str, dict[str, int]]:
    """For each half and for all, counts that add up to `total`."""
    groups = {half: [each for each in outcomes if each.regression.half == half] for half in HALVES}
    return {
        name: {"total": len(group)}
        | {fate.value: sum(each.fate is fate and not each.excused for each in group) for fate in Fate}
        | {"no effect": sum(each.excused for each in group)}
        for name, group in (groups | {"all": list(outcomes)}).items()
        if group
    }


def line(outcome: Outcome) -> str:
    return f"{outcome.fate:<15}  {outcome.regression.name:<36}  {outcome.why}".rstrip()


def ending(outcomes: Sequence[Outcome]) -> Iterator[str]:
    yield ""
    for name, score in scores(outcomes).items():
        rest = "".join(f", {what}: {n}" for what, n in score.items() if n and what not in ("total", Fate.CAUGHT))
        yield f"{name}: caught {score[Fate.CAUGHT]} of {score['total']}{rest}"
    if mapping := [each for each in outcomes if in_map_path(each.regression)]:
        named, first = sum(each.named for each in mapping), sum(each.named_first for each in mapping)
        yield (
            f"of {len(mapping)} in a map or unmap path, the function or its caller is named for {named}, "
            f"and in the first {FIRST_LINES} lines for {first}"
        )
    for outcome in outcomes:
        if outcome.fate is not Fate.CAUGHT:
            each = outcome.regression
            yield f"\n{each.name} ({outcome.fate}), in {each.function} of {each.file}"
            yield f"  No effect: {each.no_effect}" if outcome.excused else f"  {each.effect}"
            yield from [f"  Known to be missed: {each.missed}"] * bool(each.missed)
            yield f"  {' '.join(each.options)}; see {outcome.runs[-1].out.parent}"


def save(outcomes: Sequence[Outcome], planned: int, out: Path) -> None:
    rows = [
        each.regression.model_dump(exclude={"edits"})
        | {"fate": each.fate, "why": each.why, "named": each.named, "named_first": each.named_first}
        | {"runs": [{"exit": ran.code, "out": str(ran.out)} for ran in each.runs]}
        for each in outcomes
    ]
    content = {"complete": len(outcomes) == planned, "scores": scores(outcomes), "regressions": rows}
    write_atomically(out / FILE, json.dumps(content, indent=1).encode() + b"\n")
