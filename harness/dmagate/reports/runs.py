"""What the writers for CI systems are told of a run."""

from collections.abc import Iterator

from dmagate.bench.rows import Bench
from dmagate.gate.cases import Status
from dmagate.gate.rules import RunJudgement
from dmagate.reports import answer, changes, groups, pieces, shipping
from dmagate.reports.choices import Choices
from dmagate.reports.ci import Report, code, table
from dmagate.reports.wording import describe, plain, summary, witnesses


def _markdown(section: answer.Section) -> Iterator[str]:
    yield from ("", f"### {code(section.title)}", "")
    if isinstance(section, answer.Grid):
        rows = [[*map(code, names), *(label for label, _ in row)] for names, row in section.rows]
        yield from table([*map(code, section.headings)], rows)
    else:
        yield from (f"- {code(line)}" for line in section.text[1:])
        yield from ("", "```toml", *map(plain, section.toml), "```") if section.toml else ()


def report(judgement: RunJudgement, bench: Bench | None = None) -> Report:
    run = Choices(judgement.results, bench)
    stories = {case.id: describe(case, run) + witnesses(case) for case in judgement.cases}
    for group in groups.of(case for case in judgement.having(Status.FAILS) if not case.breach):
        like = f"one of {1 + len(group.others)} cells {group.shared}; the first is {group.first.id}"
        stories |= {each.id: [*stories[each.id], plain(like)] for each in group.others}
    lines = [line for section in answer.sections(judgement, run) for line in _markdown(section)]
    lines += ["", "report.html has every cell and its evidence."]
    topics = *changes.of(judgement), *pieces.of(judgement), *run.steps(), *shipping.of(judgement, run)
    return Report(judgement, "", summary(judgement), lines, stories, [line for each in topics for line in each.lines])
