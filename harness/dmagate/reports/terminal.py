"""The report on standard output: the answer, or all that is known."""

import sys
from collections.abc import Iterable, Sequence
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from dmagate.bench.rows import Bench
from dmagate.gate.cases import Case, Exit, Judgement, Status
from dmagate.gate.rules import RunJudgement
from dmagate.reports import answer, breaches, changes, groups, pieces, shipping
from dmagate.reports.choices import Choices
from dmagate.reports.topic import Topic
from dmagate.reports.wording import describe, notable, plain, remarks, summary, witnesses
from dmagate.results.model import Verdict

STYLES = {Status.FAILS: "bold white on red", Status.UNJUDGED: "bold magenta", Status.SKIPPED: "dim"}


def stdout() -> Console:
    """In a pipe nothing is wrapped or cut."""
    width = None if sys.stdout.isatty() else 10_000
    return Console(markup=False, highlight=False, emoji=False, width=width, soft_wrap=True)


def _styled(label: str, case: Case | None) -> Text:
    usual = "green" if case and case.cell and case.cell.verdict is Verdict.BLOCKED else "yellow"
    return Text(label, STYLES.get(case.status, usual) if case else "")


def print_table(console: Console, table: Table) -> None:
    for line in console.render_lines(table, pad=False):
        text = Text.assemble(*((segment.text, segment.style or "") for segment in line))
        text.rstrip()
        console.print(text)


def _print_lines(console: Console, lines: Sequence[str], style: str = "bold") -> None:
    first, *rest = map(plain, lines)
    console.print(Text(first, style))
    for line in rest:
        console.print(f"    {line}")


def print_sections(console: Console, sections: Iterable[answer.Section]) -> None:
    for section in sections:
        _print_lines(console, section.lines if isinstance(section, Topic) else [section.title])
        if isinstance(section, answer.Grid):
            table = Table(box=None, pad_edge=False)
            for heading in section.headings:
                table.add_column(Text(plain(heading)), overflow="fold")
            for names, row in section.rows:
                table.add_row(*(Text(plain(name)) for name in names), *(_styled(*each) for each in row))
            print_table(console, table)
        console.print()


def explain(cases: Iterable[Case], run: Choices) -> None:
    console = stdout()
    for case in cases:
        _print_lines(console, [*describe(case, run), *witnesses(case)], STYLES.get(case.status, "bold"))


def show(judgement: RunJudgement, bench: Bench | None = None, again: str = "dmagate report RESULTS") -> None:
    """`again` is the command that comes to the same judgement."""
    console = stdout()
    print_sections(console, answer.sections(judgement, Choices(judgement.results, bench)))
    console.print(plain(f"For the rest: {again} --full, or --cell ID"))
    conclude(console, judgement, summary(judgement), briefly=True)


def show_all(judgement: RunJudgement, bench: Bench | None = None) -> None:
    console, run = stdout(), Choices(judgement.results, bench)
    print_sections(console, [*changes.of(judgement), *breaches.of(judgement)])
    for group in groups.of(notable(judgement)):
        style = STYLES.get(group.first.status, "bold")
        _print_lines(console, [*describe(group.first, run), *group.bridge], style)
        for case in group.others:
            _print_lines(console, groups.briefly(case), style)
        console.print()
    print_sections(console, [*pieces.of(judgement), *answer.by_scenario(judgement), *run.steps()])
    print_sections(console, shipping.of(judgement, run))
    conclude(console, judgement, summary(judgement))


def conclude(
    console: Console, judgement: Judgement[Any], last_line: str, keep: str = "", *, briefly: bool = False
) -> None:
    for remark in remarks(judgement, keep, briefly=briefly):
        console.print(remark)
    console.print(Text(last_line, "bold green" if judgement.exit is Exit.PASSED else "bold red"))
