"""TAP 13 with a test for each case. A cell's variants are nested in it as KTAP, which a reader of plain TAP skips."""

from collections.abc import Iterator, Sequence

from dmagate.gate.cases import BAD, Case, Status
from dmagate.reports.ci import TAGS, Report
from dmagate.reports.wording import plain
from dmagate.results.model import Cell, Verdict

# The kernel's parser stops at the first three wherever they stand, and takes the last for a header.
STEERING = "List of all partitions:", "not syncing: VFS:", "reboot: System halted", "# Subtest:"


def _inert(text: str) -> str:
    for words in STEERING:
        text = text.replace(words, words.replace(":", " :"))
    return text


def _word(text: str) -> str:
    return plain(text).replace("#", r"\x23").strip()


def _result(number: int, name: str, directive: str, why: str, *, bad: bool) -> str:
    line = f"{'not ok' if bad else 'ok'} {number} {_word(name) or 'unnamed'}"
    return f"{line} # {directive} {_word(why)}".rstrip() if directive else line


def _directive(case: Case) -> str:
    if case.is_known or (case.status is Status.UNCLAIMED and not case.cause):
        return "XFAIL"
    return {"skipped": "SKIP", "error": "ERROR"}.get(TAGS.get(case.status, ""), "")


def _variants(case: Case, cell: Cell) -> list[str]:
    """The kernel's parser counts only the innermost tests, so one of them is bad if the cell is."""
    directives = {
        Verdict.EXPOSED: "" if case.status is Status.FAILS else "XFAIL",
        Verdict.INCONCLUSIVE: "ERROR" if case.status in BAD else "SKIP",
        Verdict.NOT_APPLICABLE: "SKIP",
        Verdict.BLOCKED: "",
    }
    bad = {Status.FAILS: (Verdict.EXPOSED, Verdict.INCONCLUSIVE), Status.UNJUDGED: (Verdict.INCONCLUSIVE,)}
    lines = []
    for number, (name, each) in enumerate(cell.variants.items(), 1):
        why = case.excuse if each.verdict is Verdict.EXPOSED else each.reason
        lines.append(_result(number, name, directives[each.verdict], why, bad=each.verdict in bad.get(case.status, ())))
    if case.status in BAD and not any(each.verdict in bad[case.status] for each in cell.variants.values()):
        lines.append(_result(len(lines) + 1, "the cell", _directive(case), case.why, bad=True))
    return lines


def _comment(lines: Sequence[str]) -> str:
    return _inert("".join(f"# {line}\n" for line in lines))


def _tests(report: Report) -> Iterator[str]:
    cases = list(report.cases())
    yield f"TAP version 13\n1..{len(cases)}\n"
    for number, (case, story) in enumerate(cases, 1):
        yield _comment(story if case.status is not Status.SKIPPED else ())
        if case.cell and len(case.cell.variants) > 1:
            variants = _variants(case, case.cell)
            yield f"  KTAP version 1\n  # Subtest: {case.id}\n  1..{len(variants)}\n"
            yield _inert("".join(f"  {line}\n" for line in variants))
        yield _inert(_result(number, case.id, _directive(case), case.why, bad=case.status in BAD)) + "\n"
    yield _comment(report.closing)


def tap(report: Report) -> str:
    return "".join(_tests(report))
