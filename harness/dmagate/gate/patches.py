"""The gate's rule for --diff: each function of the tested code that the patch changes has to have run."""

from collections.abc import Iterator, Sequence

from dmagate.gate.cases import Remark
from dmagate.results.coverage import Change, Fate
from dmagate.results.model import Results

MAX_NAMED = 10


def _files(changes: Sequence[Change]) -> str:
    more = f" and {len(changes) - MAX_NAMED} more" if len(changes) > MAX_NAMED else ""
    return ", ".join(each.file for each in changes[:MAX_NAMED]) + more


def remarks(results: Results, *, others_may_run: bool) -> Iterator[Remark]:
    if results.diff is None:
        return
    having = {fate: [each for each in results.diff if each.fate is fate] for fate in Fate}
    missed = [*having[Fate.NEVER_RAN], *having[Fate.UNKNOWN]]
    total = len(having[Fate.RAN]) + len(missed)
    if total:
        yield Remark(f"{len(having[Fate.RAN])} of the {total} changed functions of the tested code ran")
    else:
        yield Remark("the patch changes no function of the tested code")
    for each in missed:
        what = "never ran" if each.fate is Fate.NEVER_RAN else "is not known to have run"
        where = " in this shard" if others_may_run else ""
        why = f": {each.why}" if each.why else ""
        text = f"the patch changes {each.function} in {each.file}, which {what}{where}{why}"
        yield Remark(text, is_problem=not others_may_run)
    for each in having[Fate.RAN]:
        if each.lines_not_run:
            numbers = ", ".join(map(str, each.lines_not_run))
            yield Remark(f"{each.function} ran, but not these changed lines of {each.file}: {numbers}")
    if found := having[Fate.NO_FUNCTION]:
        yield Remark(f"nothing tells whether a changed macro, type or variable was used, in {_files(found)}")
    if found := having[Fate.NOT_TESTED]:
        yield Remark(f"changed, and not of the driver, DMA layer or IOMMU that this run tests: {_files(found)}")
