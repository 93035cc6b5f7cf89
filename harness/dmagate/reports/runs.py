"""What the writers for CI systems are told of a run."""

from itertools import islice

from dmagate.bench.rows import Bench
from dmagate.gate.cases import Status
from dmagate.gate.rules import RunJudgement
from dmagate.reports import breaches, changes, groups, pieces
from dmagate.reports.choices import Choices
from dmagate.reports.ci import Report, code, item, table
from dmagate.reports.wording import NOTABLE, describe, label, matrices, notable, plain, summary, witnesses

MAX_DESCRIBED = 50
MAX_EVIDENCE = 500_000  # characters; GitHub drops a job summary of more than 1 MiB


def _evidence(judgement: RunJudgement, run: Choices) -> list[str]:
    """Of the cells that need no attention, and the witnesses of all."""
    lines, size = [], 0
    for case in judgement.having(*NOTABLE, Status.KNOWN, Status.UNCLAIMED, Status.HOLDS):
        told = [case.id] if case.status in NOTABLE or case.breach else describe(case, run)
        if len(told := told + witnesses(case)) > 1:
            lines += item(told)
        if (size := size + sum(map(len, told))) > MAX_EVIDENCE:
            return [*lines, "- report.html has the rest"]
    return lines


def report(judgement: RunJudgement, bench: Bench | None = None) -> Report:
    run, lines = Choices(judgement.results, bench), []
    stories = {case.id: describe(case, run) + witnesses(case) for case in judgement.cases}
    for group in groups.of(case for case in judgement.having(Status.FAILS) if not case.breach):
        like = f"one of {1 + len(group.others)} cells {group.shared}; the first is {group.first.id}"
        stories |= {each.id: [*stories[each.id], like] for each in group.others}

    found = groups.of(notable(judgement))
    for group in found[:MAX_DESCRIBED]:
        lines += item([*describe(group.first, run), *group.bridge])
        lines += [f"    {line}" for each in group.others for line in item(groups.briefly(each))]
    if rest := sum(1 + len(group.others) for group in found[MAX_DESCRIBED:]):
        lines.append(f"- and {rest} more")
    failing = islice(breaches.of(judgement, Status.FAILS), MAX_DESCRIBED)
    topics = *failing, *breaches.accepted(judgement), *pieces.of(judgement), *changes.of(judgement), *run.steps()
    for topic in topics:
        lines += ["", f"### {code(topic.title)}", "", *(f"- {code(line)}" for line in topic.text[1:])]
        lines += ["", "```toml", *map(plain, topic.toml), "```"] if topic.toml else []
    for matrix in matrices(judgement):
        rows = [[*map(code, names), *map(label, row)] for names, row in matrix.rows.items()]
        lines += ["", f"### {code(matrix.title)}", ""]
        lines += table(["scenario", "weakness", *map(code, matrix.protections)], rows)
    if evidence := _evidence(judgement, run):
        lines += ["", "<details><summary>Each cell's evidence and witnesses</summary>", "", *evidence, "", "</details>"]
    return Report(judgement, "", summary(judgement), lines, stories, [line for each in topics for line in each.lines])
