"""TAP 13 with a test for each case. A cell's variants are nested in it as KTAP, which a reader of plain TAP skips."""

import re
from collections.abc import Iterator

from dmagate.gate.cases import BAD, Case, Status
from dmagate.reports.ci import TAGS, Report
from dmagate.reports.wording import plain
from dmagate.results.model import Cell, Verdict

# The kernel's parser stops at the first three wherever they stand, and takes the last for a header.
STEERING = re.compile(r"(List of all partitions|not syncing: VFS|reboot(?=: System halted)|^Subtest):")


def _inert(text: str) -> str:
    return STEERING.sub(r"\1 :", text) if ":" in text else text


def _result(number: int, case: Case) -> str:
    def word(text: str) -> str:
        return _inert(plain(text)).replace("#", r"\x23").strip()

    directive = "SKIP" if TAGS.get(case.status) == "skipped" else ""
    if case.is_known or (case.status is Status.UNCLAIMED and not case.cause):
        directive = "XFAIL"
    elif case.status is Status.UNJUDGED:
        directive = "ERROR"
    line = f"{'not ok' if case.status in BAD else 'ok'} {number} {word(case.id) or 'unnamed'}"
    return f"{line} # {directive} {word(case.why)}".rstrip() if directive else line


def _variants(case: Case, cell: Cell) -> list[Case]:
    """The kernel's parser counts only the innermost tests, so one of them is bad if the cell is."""
    statuses = {
        Verdict.EXPOSED: Status.FAILS if case.status is Status.FAILS else Status.KNOWN,
        Verdict.INCONCLUSIVE: Status.UNJUDGED if case.status in BAD else Status.SKIPPED,
        Verdict.NOT_APPLICABLE: Status.SKIPPED,
        Verdict.BLOCKED: Status.HOLDS,
    }
    found = [
        Case(name, statuses[each.verdict], case.excuse if each.verdict is Verdict.EXPOSED else each.reason)
        for name, each in cell.variants.items()
    ]
    if case.status in BAD and not any(each.status is case.status for each in found):
        found.append(Case("the cell", case.status, case.why))
    return found


def _lines(report: Report) -> Iterator[str]:
    cases = list(report.cases())
    yield from ("TAP version 13", f"1..{len(cases)}")
    for number, (case, story) in enumerate(cases, 1):
        yield from (f"# {_inert(line)}" for line in story if case.status is not Status.SKIPPED)
        if case.cell and len(case.cell.variants) > 1:
            variants = _variants(case, case.cell)
            yield from ("  KTAP version 1", f"  # Subtest: {case.id}", f"  1..{len(variants)}")
            yield from (f"  {_result(*each)}" for each in enumerate(variants, 1))
        yield _result(number, case)
    yield from (f"# {_inert(line)}" for line in report.closing)


def tap(report: Report) -> str:
    return "\n".join([*_lines(report), ""])
