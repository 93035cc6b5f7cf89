"""An audit, for the terminal: what is new, then each audit's causes, then their findings."""

from rich.console import Console
from rich.table import Table
from rich.text import Text

from dmagate.audit.model import Audit, Audited, Cause, Finding
from dmagate.gate.cases import Judgement, Status
from dmagate.reports import terminal
from dmagate.reports.causes import describe, named, summary
from dmagate.reports.topic import count
from dmagate.reports.wording import plain

MAX_EARLIER = 3
MAX_LISTED = 30  # findings of one audit; more would push its causes off the screen


def _place(finding: Finding) -> str:
    function, *earlier = finding.functions
    after = f", after {named(earlier, finding.lines, MAX_EARLIER)}" if earlier else ""
    return plain(named([function], finding.lines, 1) + after)


def _print_cause(console: Console, lead: str, cause: Cause, style: str = "") -> None:
    title, *rest = describe(cause)
    console.print(Text(f"{lead}{title}", style))
    for line in rest:
        console.print(f"      {line}")


def _print_new(console: Console, audit: Audit, cause: Cause) -> None:
    _print_cause(console, f"{plain(cause.name)}: a new cause: ", cause, "bold red")
    if not cause.broad:
        new = [each for each in audit.findings_of(cause) if not cause.added or {*cause.added} & {*each.functions}]
        for finding in new[:MAX_LISTED]:
            what = f"a new {finding.kind} in {finding.memory} memory"
            console.print(f"      {what}, in {_place(finding)}")


def _print_findings(console: Console, audit: Audit, audited: Audited) -> None:
    """Where there are many, those that only meet a broad cause are left to the page."""
    listed = every = [each for each in audit.findings if each.where == audited.where]
    if len(every) > MAX_LISTED:
        narrow = {cause.id for cause in audit.causes_of(audited.where) if not cause.broad}
        listed = [each for each in every if narrow & {*each.causes}]
    if every:
        rest = f"; report.html has the {len(every) - len(listed)} that are not listed" if listed != every else ""
        console.print(Text(f"\n{plain(audited.name)}: {count(len(every), 'finding')}{rest}", "bold"))
    if listed:
        table = Table("kind", "memory", "count", "function", box=None, pad_edge=False)
        for finding in listed:
            table.add_row(finding.kind, finding.memory, str(finding.count), Text(_place(finding)))
        terminal.print_table(console, table)


def show(judgement: Judgement[Audit]) -> None:
    console, audit = terminal.stdout(), judgement.results
    for cause in audit.having("new"):
        _print_new(console, audit, cause)
    for each in audit.audited:
        console.print(Text(f"\n{plain(each.name)}: {plain(audit.state(each))}", "bold"))
        for rank, cause in enumerate(audit.causes_of(each.where), 1):
            _print_cause(console, f"{rank:3}. ", cause, "bold red" if cause.standing == "new" else "")
    for each in audit.audited:
        _print_findings(console, audit, each)
    console.print()
    for case in judgement.having(Status.IMPROVED):
        console.print(plain(f"Gone: {case.why}"))
    terminal.conclude(console, judgement, summary(judgement))
