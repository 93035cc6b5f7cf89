"""What `figures` prints: the modelled figures, and how far each is from the DAMN paper's."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from rich.table import Table
from rich.text import Text

from dmagate.bench import paper
from dmagate.bench.rows import Bench, Row
from dmagate.reports import costs, terminal
from dmagate.reports.topic import count
from dmagate.reports.wording import plain

HEADINGS = ("figure", "metric", "point", "role", "paper", "modelled", "error", "at first", "binds", "")


def lines(modelled: Sequence[Row]) -> Iterator[list[str]]:
    for series in paper.SERIES:
        disorder = paper.out_of_order(series, modelled)
        for point in paper.points(series, modelled):
            is_missed = abs(point.error) > paper.TOLERANCE
            remarks = ["missed"] if is_missed else []
            remarks += [f"not below {high}" for high, low in disorder if low == point.label]
            yield [
                series.figure,
                series.metric,
                point.label,
                "held back" if point.is_held_back else "fitted",
                f"{point.theirs:.2f}",
                "" if is_missed else f"{point.ours:.2f}",
                f"{point.error:+.0%}",
                f"{series.first[point.label]:+}%" if point.label in series.first else "",
                point.row.bound or "",
                ", ".join(remarks),
            ]


def show(bench: Bench, modelled: Sequence[Row], drawn: Sequence[str], needs: Mapping[str, str], folder: Path) -> None:
    """`modelled` is empty unless the machine is the paper's. `needs` has the workloads of each figure."""
    console = terminal.stdout()
    costs.show_grids(console, bench.model_copy(update={"rows": [row for row in bench.rows if row.kind == "modelled"]}))
    if found := list(lines(modelled)):
        table = Table(*HEADINGS, box=None, pad_edge=False)
        for line in found:
            table.add_row(*line)
        console.print(Text("\nBeside the paper, in multiples of off where it has that", "bold"))
        terminal.print_table(console, table)
    console.print()
    for note in costs.notes(bench):
        console.print(note)
    if not bench.complete:
        console.print("The bench is incomplete.")
    if absent := [name for name in needs if name not in drawn]:
        workloads = " ".join(dict.fromkeys(needs[name] for name in absent))
        console.print(f"Not drawn: {', '.join(absent)}. `dmagate bench {workloads}` counts what they need.")
    console.print(plain(f"Drew {count(len(drawn), 'figure')} in {folder}."))
