"""What every report says of an audit and its causes."""

from collections.abc import Mapping, Sequence

from dmagate.audit.model import Audit, Cause
from dmagate.gate.cases import Exit, Judgement, Status
from dmagate.reports.ci import Report, item
from dmagate.reports.topic import count, some
from dmagate.reports.wording import plain

MAX_NAMED = 4  # functions, and lines of each
OUTCOMES = {
    Exit.PASSED: "The audit passed",
    Exit.FAILED: "The audit failed",
    Exit.CANNOT_JUDGE: "The audit cannot be judged",
    Exit.NOTHING_APPLIES: "No audit applies",
}


def named(functions: Sequence[str], lines: Mapping[str, Sequence[str]], most: int, most_lines: int = 1) -> str:
    def one(function: str) -> str:
        places = lines.get(function, [])[:most_lines]
        return f"{function} ({', '.join(places)})" if places else function

    return some(map(one, functions), most)


def facts(cause: Cause) -> list[tuple[str, str]]:
    """A new cause first names the functions that make it so."""
    functions = sorted(cause.functions, key=lambda function: function not in cause.added)
    kinds = f"{', '.join(cause.kinds)} in {cause.memory} memory"
    found = [
        (cause.standing or "", cause.why),
        ("seen", f"{count(cause.findings, 'finding')}, {count(cause.count, 'time')}: {kinds}"),
        ("in", named(functions, cause.lines, MAX_NAMED, 1 if cause.broad else MAX_NAMED)),
        ("through", "; ".join(cause.places) if cause.broad else ""),
        ("fix", cause.fix),
    ]
    return [(name, text) for name, text in found if text]


def describe(cause: Cause) -> list[str]:
    return [plain(line) for line in (cause.title, *(f"{name}: {text}" for name, text in facts(cause)))]


def summary(judgement: Judgement[Audit]) -> str:
    audit, outcome = judgement.results, OUTCOMES[judgement.exit]
    found = f"{outcome}: {count(len(audit.causes), 'cause')} of {count(len(audit.findings), 'finding')}"
    if not judgement.has_baseline:
        return f"{found}, which are advisory without --baseline."
    advisory = len(audit.having("advisory"))
    return f"{found}, {len(audit.having('new'))} new{f', {advisory} advisory' if advisory else ''}."


def report(judgement: Judgement[Audit]) -> Report:
    stories = {case.id: [plain(case.why), *describe(case.cause)[1:]] for case in judgement.cases if case.cause}
    lines = [line for case in judgement.cases if not case.cause for line in item([case.why])]
    others = Status.ADVISORY, Status.KNOWN, Status.UNCLAIMED
    for title, statuses in (("New causes", [Status.FAILS]), ("Causes", others), ("Gone", [Status.IMPROVED])):
        if told := [line for case in judgement.cases if case.status in statuses for line in item(stories[case.id])]:
            lines += ["", f"### {title}", "", *told]
    stories |= {case.id: [plain(f"Gone: {case.why}")] for case in judgement.having(Status.IMPROVED)}
    return Report(judgement, "audit", summary(judgement), lines, stories)
