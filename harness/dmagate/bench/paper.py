"""Holds the model against the DAMN paper's points, and keeps back the figures in which it fails."""

import tomllib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import permutations
from pathlib import Path

from pydantic import BaseModel, ConfigDict

from dmagate.bench.rows import Row
from dmagate.machine.tables import OFF

TOLERANCE, DISTINCT = 0.2, 1.1
WORKLOADS = {
    "receive": "offload.rx",
    "send": "offload.tx",
    "all-receive": "offload.rx.all-cores",
    "all-both": "offload.both.all-cores",
    "memcached": "offload.memcached.all-cores",
    "corun": "corun",
    "small-packets": "tcp-rx",
}
VARIANTS = {"damn, huge pages": ".huge", "damn, no IOMMU": ".no-iommu"}


class Series(BaseModel):
    """See paper.toml."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    figure: str
    experiment: str
    metric: str
    unit: str = ""
    values: dict[str, float]
    sets: tuple[str, ...] = ()
    first: dict[str, int] = {}
    missed: tuple[str, ...] = ()
    contradicted: tuple[str, ...] = ()

    @property
    def workload(self) -> str:
        return WORKLOADS[self.experiment]

    def place_of(self, label: str) -> tuple[str, str]:
        """A point's workload and protection."""
        return self.workload + VARIANTS.get(label, ""), label.partition(",")[0]

    def row_of(self, label: str, rows: Sequence[Row]) -> Row | None:
        """Without offloads, the model gives throughput only as a multiple."""
        for metric in (self.metric, f"relative_{self.metric}"):
            for row in rows:
                if (row.workload, row.protection) == self.place_of(label) and row.metric == metric:
                    return row
        return None


SERIES = [Series(**each) for each in tomllib.loads(Path(__file__).with_suffix(".toml").read_text())["series"]]


@dataclass(frozen=True)
class Point:
    """Both figures are multiples of `off`'s, if the series has that."""

    series: Series
    label: str
    theirs: float
    ours: float
    row: Row

    @property
    def error(self) -> float:
        return self.ours / self.theirs - 1

    @property
    def is_held_back(self) -> bool:
        return self.label not in self.series.sets


def points(series: Series, modelled: Sequence[Row]) -> Iterator[Point]:
    off = series.row_of(OFF, modelled)
    for label, value in series.values.items():
        if not (row := series.row_of(label, modelled)):
            continue
        if OFF not in series.values:
            yield Point(series, label, value, row.value, row)
        elif off and off.value and label != OFF:
            yield Point(series, label, value / series.values[OFF], row.value / off.value, row)


def out_of_order(series: Series, modelled: Sequence[Row]) -> list[tuple[str, str]]:
    """The pairs whose first is clearly higher in the paper, and is not higher here."""
    ours = {label: row.value for label in series.values if (row := series.row_of(label, modelled))}
    apart = ((high, low) for high, low in permutations(ours, 2) if series.values[high] > DISTINCT * series.values[low])
    return [(high, low) for high, low in apart if ours[high] <= ours[low]]


def _withholds(series: Series, protection: str) -> bool:
    """A series with a miss gives only the points that it meets, and none if it misses as many as it meets."""
    met = series.values.keys() - set(series.missed)
    if series.missed and (protection not in met or len(met - {OFF}) <= len(series.missed)):
        return True
    return protection in series.contradicted


def _is_misleading(row: Row) -> bool:
    """The rows without offloads are older than this test. They stay, and the reports give their error."""
    following = {"throughput": ("relative_throughput", "memory_bandwidth", "cpu_use")}
    return any(
        row.metric in (series.metric, *following.get(series.metric, ())) and _withholds(series, row.protection)
        for series in SERIES
        if series.workload == row.workload and series.experiment != "small-packets"
    )


def published(modelled: Sequence[Row], *, beside: bool) -> list[Row]:
    """The rows that may be shown, with the paper's own figure `beside` those that have one."""
    theirs: dict[tuple[str, ...], float] = {}
    for series in SERIES[::-1] if beside else ():
        for label, value in series.values.items():
            if series.unit:
                theirs[*series.place_of(label), series.metric] = value
            if series.metric == "throughput":
                theirs[*series.place_of(label), "relative_throughput"] = round(value / series.values[OFF], 3)
    kept = (row for row in modelled if not _is_misleading(row))
    return [row.model_copy(update={"paper": theirs.get((row.workload, row.protection, row.metric))}) for row in kept]
