"""The papers' figures as SVG, each under its number, with the paper's points beside ours."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from matplotlib.axes import Axes

from dmagate.bench import paper
from dmagate.bench.rows import Bench, Row
from dmagate.host.files import write_atomically
from dmagate.machine.tables import OFF
from dmagate.reports.costs import place_of
from dmagate.reports.figures import HATCHES, colour_of, draw_lines, numbered, svg
from dmagate.reports.topic import count

THEIRS = "the paper, on hardware"
# The paper's CPU use in multiples of `off`'s, by bytes read and by block size. We have only instructions for these.
FIGURE_8 = {1024: {"damn": 1.2, "shadow": 2.0}, 16384: {"damn": 1.5, "shadow": 2.0}}
FIGURE_11: dict[int, dict[str, float]] = {
    512: {"deferred": 1, "strict": 2, "shadow": 1},
    32768: {"deferred": 1, "strict": 1, "shadow": 1},
}

Panel = Callable[[Axes], None]
Bar = tuple[str, Row | None, float | None]  # its label, our row, and the paper's value


@dataclass(frozen=True)
class Plate:
    name: str
    workload: str  # that `bench` has to run for it
    panels: Callable[[Bench], Sequence[Panel | None]]


def _draw_bars(axes: Axes, bench: Bench, bars: Sequence[Bar], title: str, label: str) -> None:
    for place, (_, row, theirs) in enumerate(bars):
        if row:
            hatch = HATCHES[place_of(row.protection, bench) % len(HATCHES)]
            drawn = axes.bar(place, row.value, color=colour_of(row.protection, bench), hatch=hatch)
            axes.bar_label(drawn, [row.bound or ""], padding=6, fontsize=8)
        else:
            axes.annotate("no figure", (place, 0), (0, 4), textcoords="offset points", ha="center", rotation=90)
        if theirs:
            axes.plot(place, theirs, "D", color="w", markeredgecolor="k", markersize=6, label=THEIRS)
    axes.set_xticks(range(len(bars)), [name.replace(", ", ",\n") for name, _, _ in bars], rotation=30, ha="right")
    axes.set(title=title, ylabel=label, xlim=(-0.6, len(bars) - 0.4))
    axes.margins(y=0.3)
    axes.set_ylim(bottom=0)
    if handles := axes.get_legend_handles_labels()[0]:
        axes.legend(handles[:1], [THEIRS], frameon=False, loc="upper right", fontsize=8)


def _bars(bench: Bench, bars: Sequence[Bar], title: str) -> Panel | None:
    if not (first := next((row for _, row, _ in bars if row), None)):
        return None
    label = f"{first.metric.removeprefix('relative_')}, {first.unit} ({first.kind})"
    return partial(_draw_bars, bench=bench, bars=bars, title=title, label=label)


def _rows(bench: Bench, workload: str, metric: str) -> dict[str, Row]:
    return {row.protection: row for row in bench.rows if (row.workload, row.metric) == (workload, metric)}


def _by_protection(bench: Bench, workload: str, metric: str, title: str) -> Panel | None:
    """A series with no unit is in multiples of `off`, and is drawn at our `off`'s scale."""
    ours, theirs = _rows(bench, workload, metric), dict[str, float]()
    if series := next((each for each in paper.SERIES if (each.workload, each.metric) == (workload, metric)), None):
        theirs = series.values
        if not series.unit and (off := ours.get(OFF)) and off.value:
            scaled = {name: {"value": row.value / off.value, "unit": f"of {OFF}"} for name, row in ours.items()}
            ours = {name: row.model_copy(update=scaled[name]) for name, row in ours.items()}
    names = sorted({*ours, *theirs}, key=lambda name: place_of(name, bench))
    return _bars(bench, [(name, ours.get(name), theirs.get(name)) for name in names], title)


def _modelled(workload: str, title: str, *metrics: str) -> Callable[[Bench], list[Panel | None]]:
    return lambda bench: [_by_protection(bench, workload, metric, title) for metric in metrics]


def _figure_2(bench: Bench) -> list[Panel | None]:
    beside, alone = (_rows(bench, workload, "search_dram_reads") for workload in ("corun", "corun.alone"))
    bars: list[Bar] = [*((name, row, None) for name, row in beside.items()), ("no traffic", alone.get(OFF), None)]
    return [
        *_modelled("corun", "TCP on 4 cores beside a search", "throughput", "search_time")(bench),
        _bars(bench, bars, "the search's misses; its time is not given"),
    ]


def _table_3(bench: Bench) -> list[Panel | None]:
    series = next(each for each in paper.SERIES if each.figure == "table-3")
    bars = [(label, series.row_of(label, bench.rows), value) for label, value in series.values.items()]
    return [_bars(bench, bars, "both ways on all cores")]


def _over(prefix: str, metric: str, label: str, title: str) -> Callable[[Bench], list[Panel | None]]:
    def panels(bench: Bench) -> list[Panel | None]:
        def draw(axes: Axes) -> None:
            draw_lines(axes, bench, rows, label)
            axes.set_title(title)

        rows = numbered(bench, prefix, metric)
        return [draw if rows else None]

    return panels


def _instructions(
    prefix: str, label: str, theirs: dict[int, dict[str, float]]
) -> Callable[[Bench], list[Panel | None]]:
    def panels(bench: Bench) -> list[Panel | None]:
        def draw(axes: Axes) -> None:
            draw_lines(axes, bench, rows, label)
            for size, values in theirs.items():
                for name, value in values.items():
                    axes.plot(size, value, "D", color=colour_of(name, bench), markeredgecolor="k", markersize=7)
            title = "lines: our instructions; diamonds: the paper's CPU use"
            axes.set(title=title, ylabel=f"multiple of {OFF} (counted)")
            axes.set_ylim(0, max(2.2, axes.get_ylim()[1]))

        found = numbered(bench, prefix, "instructions_per_byte")
        off = {row.workload: row.value for row in found if row.protection == OFF}
        rows = [
            row.model_copy(update={"value": row.value / off[row.workload]}) for row in found if off.get(row.workload)
        ]
        return [draw if rows else None]

    return panels


def _neighbours(bench: Bench) -> list[Panel | None]:
    def panel(way: str) -> Panel | None:
        rows = numbered(bench, "iotlb.neighbour.", f"{way}_iotlb_misses")
        bars: list[Bar] = [(count(int(row.workload.rpartition(".")[2]), "stream"), row, None) for row in rows]
        return _bars(bench, bars, f"a {way} IOTLB, by the other NIC's traffic")

    return [panel("shared"), panel("divided")]


PLATES = (
    Plate(
        "figure-1", "offload", _modelled("offload.both.all-cores", "both ways on all cores", "throughput", "cpu_use")
    ),
    Plate("figure-2", "corun", _figure_2),
    Plate("figure-4a", "offload", _modelled("offload.rx", "receive on one core", "throughput")),
    Plate("figure-4b", "offload", _modelled("offload.tx", "send on one core", "throughput")),
    Plate("figure-5a", "offload", _modelled("offload.rx.all-cores", "receive on all cores", "throughput", "cpu_use")),
    Plate("figure-5b", "offload", _modelled("offload.tx.all-cores", "send on all cores", "throughput", "cpu_use")),
    Plate(
        "figure-6",
        "offload",
        _modelled("offload.both.all-cores", "both ways on all cores", "throughput", "memory_bandwidth"),
    ),
    Plate("figure-7", "offload", _modelled("offload.memcached.all-cores", "memcached", "throughput", "cpu_use")),
    Plate("figure-8", "netfilter", _instructions("netfilter.", "bytes of each packet that a rule reads", FIGURE_8)),
    Plate(
        "figure-9",
        "exposure",
        _over("exposure.", "pages_ever_used", "MiB of traffic", "in the paper, stock Linux's grow for 30 minutes"),
    ),
    Plate(
        "figure-10", "memory", _over("memory.", "memory_used", "streams", "in the paper, damn is within 270 MiB of off")
    ),
    Plate("figure-11", "nvme", _instructions("nvme.", "bytes in a read", FIGURE_11)),
    Plate("table-3", "offload", _table_3),
    Plate(
        "slides-rings",
        "iotlb",
        _over(
            "iotlb.rate.",
            "small_packet_rate",
            "buffers in the ring, two to 4 KiB",
            "on hardware, it falls past 64 pages",
        ),
    ),
    Plate(
        "slides-reuse",
        "iotlb",
        _over("iotlb.reuse.", "small_packet_rate", "entries in the IOTLB", "a ring of 64 buffers, from a large pool"),
    ),
    Plate("slides-two-devices", "iotlb", _neighbours),
)
NEEDS = {plate.name: plate.workload for plate in PLATES}


def _picture(panels: Sequence[Panel]) -> str:
    def draw(*all_axes: Axes) -> None:
        for panel, axes in zip(panels, all_axes, strict=True):
            panel(axes)

    return svg(draw, len(panels), 2.5 + 4 * len(panels), alike=False)


def write(bench: Bench, folder: Path) -> list[str]:
    """Draw each figure that the bench has counts for, and return their names. An earlier one of the others goes."""
    drawn = []
    for plate in PLATES:
        if panels := [panel for panel in plate.panels(bench) if panel]:
            write_atomically(folder / f"{plate.name}.svg", _picture(panels).encode())
            drawn.append(plate.name)
        else:
            (folder / f"{plate.name}.svg").unlink(missing_ok=True)
    return drawn
