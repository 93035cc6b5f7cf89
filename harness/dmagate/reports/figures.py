"""A bench's figures as SVG."""

import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import cycle
from statistics import geometric_mean
from typing import Any

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from dmagate.bench.rows import Bench, Row
from dmagate.reports.costs import place_of
from dmagate.reports.prices import OFFLOADED, STREAMS
from dmagate.results.model import Results, Verdict

STYLE: Any = {"svg.fonttype": "none", "svg.hashsalt": "dmagate", "text.parse_math": False, "font.size": 9}
# Laid over matplotlib's black on white, for a reader in dark mode
DARK = """<style>@media (prefers-color-scheme: dark) {
svg { fill: #e6edf3 }
[style*="fill: #ffffff"] { fill: #0d1117 !important }
[style*="stroke: #000000"] { stroke: #e6edf3 !important }
}</style>"""
# No series is told from another by its colour alone.
HATCHES = ("", "///", "...", "xxx", "---", "\\\\\\", "ooo", "+++")
MARKERS = "osD^vPX*"
# The workloads whose names end in a number, with the metric to draw over it
SERIES = {
    "netfilter": ("instructions_per_byte", "bytes of each packet that a rule reads"),
    "exposure": ("pages_ever_used", "MiB of traffic"),
    "memory": ("memory_used", "streams"),
    "iotlb": ("iotlb_misses_per_packet", "descriptors in the receive ring"),
}


def colour_of(protection: str, bench: Bench) -> str:
    return f"C{place_of(protection, bench)}"


def svg(draw: Callable[..., None], panels: int = 1, width: float = 9, *, alike: bool = True) -> str:
    """`draw` gets each panel's axes. Panels that are `alike` share their scale."""
    with rc_context(STYLE):
        figure, text = Figure((width, 3.6), layout="constrained"), io.StringIO()
        axes = figure.subplots(1, panels, sharey=alike, squeeze=False)[0]
        draw(*axes)
        for each in axes:
            each.spines[["top", "right"]].set_visible(False)
        figure.savefig(text, format="svg", metadata={"Date": None})
    return text.getvalue().replace("</svg>", f"{DARK}\n</svg>")


def _relative(bench: Bench, metric: str, workloads: Sequence[str] = STREAMS) -> dict[str, float]:
    rows = [row for row in bench.rows if row.workload in workloads and row.metric == metric and row.value > 0]
    unprotected = {row.key[:2]: row.value for row in rows if row.protection == "off"}
    ratios: dict[str, list[float]] = {}
    for row in rows:
        if row.key[:2] in unprotected:
            ratios.setdefault(row.protection, []).append(row.value / unprotected[row.key[:2]])
    return {protection: geometric_mean(values) for protection, values in ratios.items()}


def _exposure(bench: Bench, protections: Sequence[str], results: Results | None) -> tuple[dict[str, float], str]:
    """By verdicts where a run of the same kernel has them all, and else by claims."""
    cells = [cell for cell in results.cells if cell.verdict is not Verdict.NOT_APPLICABLE] if results else []
    open_ = {
        name: [cell.verdict is not Verdict.BLOCKED for cell in cells if cell.protection == name] for name in protections
    }
    if all(open_.values()):
        return {name: 100 * sum(each) / len(each) for name, each in open_.items()}, "cells that are not blocked (%)"
    claims = {name: set(each.weaknesses) for name, each in bench.claims.items()}
    weaknesses = set[str]().union(*claims.values())
    unclaimed: dict[str, float] = {name: len(weaknesses - claims.get(name, set())) for name in protections}
    return unclaimed, "weaknesses that it does not claim to stop"


def exposure_against_cost(bench: Bench, results: Results | None) -> str | None:
    instructions = _relative(bench, "instructions_per_byte")
    if len(instructions) < 2:
        return None
    alike = results if results and results.kernel == bench.kernel else None
    exposure, meaning = _exposure(bench, list(instructions), alike)

    def panel(axes: Axes, costs: Mapping[str, float], label: str) -> None:
        for protection, cost in costs.items():
            axes.scatter(cost, exposure[protection], 50, colour_of(protection, bench))
            offset = (-12, -14) if protection == "damn" else (7, -3)  # it lies beside shadow
            axes.annotate(protection, (cost, exposure[protection]), offset, textcoords="offset points")
        axes.set_xlabel(f"{label}, as a multiple of off's")
        axes.margins(0.15, 0.08)

    def draw(left: Axes, right: Axes) -> None:
        panel(left, instructions, "counted instructions per TCP byte")
        offloaded = _relative(bench, "relative_throughput", OFFLOADED[:1])
        speeds = offloaded or _relative(bench, "relative_throughput")
        label = "modelled time to receive with LRO" if offloaded else "modelled time per byte without LRO"
        panel(right, {name: 1 / value for name, value in speeds.items()}, label)
        left.set_ylabel(meaning)

    return svg(draw, 2)


def _bars(bench: Bench, rows: Sequence[Row]) -> str:
    groups, protections = (
        list(dict.fromkeys(keys)) for keys in zip(*((r.key[:2], r.protection) for r in rows), strict=True)
    )

    def draw(axes: Axes) -> None:
        for row in rows:
            place = groups.index(row.key[:2]) + (protections.index(row.protection) + 0.5) / (len(protections) + 1)
            colour = colour_of(row.protection, bench)
            hatch = HATCHES[place_of(row.protection, bench) % len(HATCHES)]
            axes.bar(place, row.value, 1 / (len(protections) + 1), color=colour, hatch=hatch, label=row.protection)
            if row.paper:
                axes.plot(place, row.paper, "kD", markersize=3, label="the paper, on hardware")
        handles, labels = axes.get_legend_handles_labels()
        named = dict(zip(labels, handles, strict=True))
        axes.legend(named.values(), named, frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
        axes.set_xticks(
            [place + 0.45 for place in range(len(groups))], ["\n".join(group).replace(".", "\n", 1) for group in groups]
        )
        axes.set_ylabel(f"{rows[0].metric} ({rows[0].kind})")

    return svg(draw, width=3 + 1.5 * len(groups))


def draw_lines(axes: Axes, bench: Bench, rows: Sequence[Row], label: str) -> None:
    """Over the number that ends each workload's name."""
    lines: dict[tuple[str, str], list[tuple[int, float]]] = {}
    for row in rows:
        name, _, number = row.workload.rpartition(".")
        lines.setdefault((row.protection, name.partition(".")[2]), []).append((int(number), row.value))

    for ((protection, variant), points), marker in zip(lines.items(), cycle(MARKERS)):
        colour = None if variant else colour_of(protection, bench)
        axes.plot(*zip(*points, strict=True), f"{marker}-", color=colour, label=f"{protection} {variant}")
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set(
        xlabel=label,
        ylabel=f"{rows[0].metric} ({rows[0].kind})",
        ylim=(0, 1.08 * max(row.value for row in rows) or 1),
    )
    axes.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1))


def numbered(bench: Bench, prefix: str, metric: str) -> list[Row]:
    rows = (row for row in bench.rows if row.metric == metric and row.workload.startswith(prefix))
    return [row for row in rows if row.workload.rpartition(".")[2].isdecimal()]


def all_of(bench: Bench, results: Results | None) -> Iterator[tuple[str, str]]:
    """Each figure for which the bench has data, with its name."""
    if picture := exposure_against_cost(bench, results):
        yield "exposure-cost", picture
    if rows := [row for row in bench.rows if row.metric == "instructions_per_byte" and row.workload in STREAMS]:
        yield "instructions", _bars(bench, rows)
    compared = {row.workload for row in bench.rows if row.paper and row.workload not in STREAMS}
    if rows := [row for row in bench.rows if row.metric == "relative_throughput" and row.workload in compared]:
        yield "throughput", _bars(bench, rows)
    for name, (metric, label) in SERIES.items():
        if rows := numbered(bench, f"{name}.", metric):
            yield name, svg(partial(draw_lines, bench=bench, rows=rows, label=label), width=6.5)
