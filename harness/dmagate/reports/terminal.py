"""The report on standard output: what needs attention, then the matrix, then the outcome."""

import sys
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from dmagate.bench.rows import Bench
from dmagate.gate.cases import BAD, Case, Exit, Judgement, Status
from dmagate.gate.rules import RunJudgement
from dmagate.reports import breaches, changes, groups, pieces
from dmagate.reports.choices import Choices
from dmagate.reports.topic import Topic
from dmagate.reports.wording import NOTABLE, describe, label, matrices, notable, plain, remarks, summary, witnesses
from dmagate.results.model import Verdict

MAX_DESCRIBED = 10  # causes of each status
MAX_NAMED = 20  # further cells of each cause
STYLES = {Status.FAILS: "bold white on red", Status.UNJUDGED: "bold magenta", Status.SKIPPED: "dim"}


def stdout() -> Console:
    """In a pipe nothing is wrapped or cut."""
    width = None if sys.stdout.isatty() else 10_000
    return Console(markup=False, highlight=False, emoji=False, width=width, soft_wrap=True)


def _styled(case: Case | None) -> Text:
    if case is None or case.cell is None:
        return Text()
    usual = "green" if case.cell.verdict is Verdict.BLOCKED else "yellow"
    return Text(label(case), STYLES.get(case.status, usual))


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


def print_topics(console: Console, topics: Iterable[Topic]) -> None:
    for topic in topics:
        console.print()
        _print_lines(console, topic.lines)


def explain(cases: Iterable[Case], run: Choices) -> None:
    console = stdout()
    for case in cases:
        _print_lines(console, [*describe(case, run), *witnesses(case)], STYLES.get(case.status, "bold"))


def _print_notable(console: Console, judgement: RunJudgement, run: Choices) -> None:
    for status in NOTABLE:
        found = groups.of(case for case in notable(judgement) if case.status is status)
        style = STYLES.get(status, "bold")
        for group in found[:MAX_DESCRIBED]:
            _print_lines(console, [*describe(group.first, run), *group.bridge], style)
            for case in group.others[:MAX_NAMED]:
                _print_lines(console, groups.briefly(case), style)
            if len(group.others) > MAX_NAMED:
                console.print(f"... and {len(group.others) - MAX_NAMED} more like it")
        if rest := sum(1 + len(group.others) for group in found[MAX_DESCRIBED:]):
            console.print(f"... and {rest} more; each {status}")


def show(judgement: RunJudgement, bench: Bench | None = None) -> None:
    console, run = stdout(), Choices(judgement.results, bench)
    _print_notable(console, judgement, run)
    kinds = (Status.KNOWN, Status.UNCLAIMED), (Status.HOLDS,)
    quiet = [[case for case in judgement.having(*kind) if not case.breach] for kind in kinds]
    told = [] if judgement.having(*BAD) else [each for few in quiet if len(few) <= MAX_DESCRIBED for each in few]
    explain(told, run)
    if judgement.exit is Exit.NOTHING_APPLIES:
        for why in dict.fromkeys(case.why for case in judgement.cases):
            console.print(f"n/a: {plain(why)}")

    for matrix in matrices(judgement):
        table = Table(box=None, pad_edge=False)
        for heading in ("scenario", "weakness", *matrix.protections):
            table.add_column(Text(plain(heading)), overflow="fold")
        for names, row in matrix.rows.items():
            table.add_row(*(Text(plain(name)) for name in names), *map(_styled, row))
        console.print(Text(f"\n{plain(matrix.title)}, Linux {plain(judgement.results.kernel.title)}", "bold"))
        print_table(console, table)

    print_topics(console, [*run.steps(), *changes.of(judgement), *pieces.of(judgement)])
    print_topics(console, [*breaches.accepted(judgement), *islice(breaches.of(judgement, Status.FAILS), MAX_DESCRIBED)])
    console.print()
    if len(told) < sum(map(len, quiet)):
        console.print("For the evidence of any cell: dmagate report RESULTS --cell ID")
    conclude(console, judgement, summary(judgement))


def conclude(console: Console, judgement: Judgement[Any], last_line: str, keep: str = "") -> None:
    for remark in remarks(judgement, keep):
        console.print(remark)
    console.print(Text(last_line, "bold green" if judgement.exit is Exit.PASSED else "bold red"))
