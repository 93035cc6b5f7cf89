"""A bench's figures as tables: for the terminal, CI, a spreadsheet and LaTeX."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import median

from rich.console import Console
from rich.table import Table
from rich.text import Text

from dmagate.bench.rows import Bench, Row
from dmagate.gate.cases import Exit, Judgement, Status
from dmagate.reports import choices, terminal
from dmagate.reports.ci import Report, code, table
from dmagate.reports.topic import count
from dmagate.reports.wording import plain
from dmagate.results.model import Results

CAVEAT = (
    "Counts of what the kernel does carry over to hardware. IOTLB hits and misses do not: they come from QEMU's model. "
    "Timed figures follow the emulation's clock, and modelled ones a formula."
)
CONDITIONS = (
    "The workloads offload and corun have TSO and LRO, as the DAMN paper had. The other streams have no LRO, and there "
    "the model is too kind: at MTU 1500 the paper's hardware kept 0.25 of off under deferred and 0.125 under strict."
)
BOUNDS = "A modelled rate is followed by what binds it. Under the paper's conditions, one that misses it is left out."
SEARCH = "The search's time is not given: in the paper shadow slows it by 1.44 times, which the model does not reach."
# The files have these too.
MINOR = re.compile("bytes_per_(packet|request)|unmaps_|iotlb_hits_|received_share|search_instructions")
LATEX = {char: rf"\{char}" for char in "#$%&_{}"} | {"\\": r"\textbackslash{}", "~": r"\~{}", "^": r"\^{}"}


@dataclass(frozen=True)
class Grid:
    """One metric: a line for each workload and device, and a column for each protection."""

    metric: str
    title: str
    headings: list[str]
    lines: list[list[str]]


def _natural(name: str) -> list[tuple[int, str]]:
    return [(int(part), "") if part.isdecimal() else (0, part) for part in name.split(".")]


def place_of(protection: str, bench: Bench) -> int:
    return [*bench.claims, protection].index(protection)


def in_order(rows: Iterable[Row], bench: Bench) -> list[Row]:
    return sorted(rows, key=lambda row: (_natural(row.workload), row.device, place_of(row.protection, bench)))


def _cell(row: Row | None, usual_kind: str) -> str:
    if not row:
        return ""
    value = f"{row.value:.0f}" if row.value >= 1000 else f"{row.value:.3g}"
    value += " (noisy)" if row.noise else ""
    value += f" ({row.kind})" if row.kind != usual_kind else ""
    return value + (f" {row.bound}" if row.bound else "") + (f" [{row.paper:.3g}]" if row.paper else "")


def grids(bench: Bench) -> list[Grid]:
    found = []
    for metric in dict.fromkeys(row.metric for row in bench.rows):
        rows = {(row.workload, row.device, row.protection): row for row in bench.rows if row.metric == metric}
        protections = sorted({key[2] for key in rows}, key=lambda name: place_of(name, bench))
        usual = min(rows.values(), key=lambda row: row.kind)
        lines = [
            [*line, *(_cell(rows.get((*line, protection)), usual.kind) for protection in protections)]
            for line in dict.fromkeys(key[:2] for key in rows)
        ]
        beside = ", with the paper's in brackets" if any(row.paper for row in rows.values()) else ""
        source = " in QEMU's model of an IOTLB, not on hardware" if metric.startswith("iotlb_") else ""
        title = f"{metric} ({usual.unit}, {usual.kind}{source}{beside})"
        found.append(Grid(metric, title, ["workload", "device", *protections], lines))
    return found


def spread(bench: Bench) -> str:
    known = [row for row in bench.rows if row.kind == "counted" and row.spread is not None and row.value > row.floor]
    noisy = sum(bool(row.noise) for row in bench.rows)
    if not (known := [row for row in known if not row.noise]):
        return ""
    worst = max(known, key=lambda row: row.spread or 0)
    return (
        f"Spread of counted figures: median {median(row.spread or 0 for row in known):.1%}, at most "
        f"{worst.spread:.1%} ({worst.metric} of {worst.workload}, {worst.protection}, {worst.device})."
    ) + (f" That leaves out the {noisy} marked noisy, which do not repeat from boot to boot." if noisy else "")


def gaps(bench: Bench) -> list[str]:
    """Why a table that a reader expects is not there."""
    streams = {row.key[:2] for row in bench.rows if row.metric == "bytes_per_packet"}
    if not streams or any(row.metric == "relative_throughput" for row in bench.rows):
        return []
    return [
        "There is no table of modelled throughput (relative_throughput): it is a multiple of off's, and off was not "
        "measured. Add off to -p for it."
    ]


def notes(bench: Bench) -> list[str]:
    """How to read the modelled rates."""
    found = [BOUNDS, CONDITIONS] if any(row.bound for row in bench.rows) else []
    return [*found, SEARCH] if any(row.workload == "corun" for row in bench.rows) else found


def summary(judgement: Judgement[Bench]) -> str:
    if judgement.exit is Exit.NOTHING_APPLIES:
        return "None of these workloads applies to this kernel, protection and device."
    outcome = {Exit.PASSED: "passed", Exit.FAILED: "failed"}.get(judgement.exit, "cannot be judged")
    grown, judged = len(judgement.having(Status.FAILS)), len(judgement.having(Status.FAILS, Status.HOLDS))
    if not judgement.has_baseline:
        return f"The bench {outcome}: {count(judged, 'counted figure')}, which only a --baseline would limit."
    return f"The bench {outcome}. {grown or 'None'} of {judged} counted figures grew by more than the margin."


def report(judgement: Judgement[Bench]) -> Report:
    lines = [f"- {code(case.why)}" for case in judgement.having(Status.FAILS)]
    for grid in (each for each in grids(judgement.results) if not MINOR.match(each.metric)):
        headings, *rows = ([*map(code, line)] for line in (grid.headings, *grid.lines))
        lines += ["", f"### {code(grid.title)}", "", *table(headings, rows)]
    return Report(judgement, "bench", summary(judgement), [*lines, "", CAVEAT, *notes(judgement.results)])


def show_grids(console: Console, bench: Bench) -> None:
    for grid in (each for each in grids(bench) if not MINOR.match(each.metric)):
        shown = Table(*grid.headings, box=None, pad_edge=False)
        for line in grid.lines:
            shown.add_row(*line)
        console.print(Text(f"\n{grid.title}", "bold"))
        terminal.print_table(console, shown)


def show(judgement: Judgement[Bench], results: Results | None = None) -> None:
    console, bench = terminal.stdout(), judgement.results
    show_grids(console, bench)
    console.print()
    terminal.print_sections(console, choices.of_bench(bench, results))
    grown = (case.why for case in judgement.having(Status.FAILS))
    for message in (CAVEAT, *notes(bench), *gaps(bench), *filter(None, [spread(bench)]), *grown):
        console.print(plain(message))
    terminal.conclude(console, judgement, summary(judgement), keep="\n")


def as_csv(bench: Bench) -> str:
    """All text in it is dmagate's own."""
    text = io.StringIO()
    writer = csv.DictWriter(text, list(Row.model_fields))
    writer.writeheader()
    writer.writerows(row.model_dump() for row in bench.rows)
    return text.getvalue()


def as_latex(bench: Bench) -> str:
    def line(cells: Sequence[str]) -> str:
        return " & ".join(cell.translate(str.maketrans(LATEX)) for cell in cells)

    tables = [r"% Needs \usepackage{booktabs,longtable}"]
    for grid in grids(bench):
        tables += [
            rf"\begin{{longtable}}{{ll{'r' * (len(grid.headings) - 2)}}}",
            rf"\caption{{{line([grid.title])}}} \\ \toprule",
            rf"{line(grid.headings)} \\ \midrule \endhead",
            *(rf"{line(cells)} \\" for cells in grid.lines),
            "\\bottomrule\n\\end{longtable}\n",
        ]
    return "\n".join(tables)
