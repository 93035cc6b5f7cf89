"""bench.json: its model, and how samples make a row."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from statistics import fmean, median
from typing import Annotated, Literal

from pydantic import Field, PositiveInt

from dmagate.results.model import Claims, KernelId, Model
from dmagate.results.store import load_as, save_as

FILE = "bench.json"

Kind = Literal["counted", "timed", "modelled"]
Bound = Literal["core", "queue", "memory", "device", "link"]


class Row(Model):
    workload: str
    protection: str
    device: str
    metric: str
    value: float = Field(allow_inf_nan=False)
    unit: str
    kind: Kind
    spread: float | None = Field(default=None, description="Of the samples: their range, over their mean.")
    paper: float | None = Field(default=None, description="What the DAMN paper measured on hardware.")
    noise: float | None = Field(
        default=None,
        ge=0,
        allow_inf_nan=False,
        description="Set on a counted figure that does not repeat: its measured range between boots, in its unit.",
    )
    bound: Bound | None = Field(default=None, description="Of a modelled rate: what allows the least.")

    @property
    def key(self) -> tuple[str, str, str, str]:
        return self.workload, self.device, self.metric, self.protection

    @property
    def floor(self) -> float:
        """Less than this is noise in a figure near zero, such as a few stray misses in hundreds of requests."""
        return 0.02 if self.unit.startswith("1/") else 0.005


class Curve(Model):
    """A count in a simulated cache, at each of its sizes. The model reads these, and no baseline limits them."""

    workload: str
    protection: str
    device: str
    metric: str
    unit: str
    kind: Literal["counted"] = "counted"
    points: dict[PositiveInt, Annotated[float, Field(ge=0, allow_inf_nan=False)]] = Field(
        min_length=1, description="By size: in bytes for the last-level cache, and in entries for the IOMMU's caches."
    )

    @property
    def key(self) -> tuple[str, str, str, str]:
        return self.workload, self.device, self.metric, self.protection


class Bench(Model):
    format: Literal[1]
    complete: bool = True
    kernel: KernelId | None = None
    problems: list[str] = Field(default=[], description="Why something could not be measured.")
    skipped: list[str] = Field(default=[], description="The static facts that ruled something out.")
    claims: dict[str, Claims] = Field(default={}, description="By protection.")
    machine: dict[str, float] = Field(default={}, description="The constants behind the modelled figures.")
    rows: list[Row]
    curves: list[Curve] = Field(default=[], description="What the model needs beyond the rows.")

    @property
    def counted(self) -> dict[tuple[str, ...], Row]:
        return {row.key: row for row in self.rows if row.kind == "counted"}


def averaged(samples: Iterable[Row]) -> Iterator[Row]:
    groups: dict[tuple[str, ...], list[Row]] = {}
    for row in samples:
        groups.setdefault(row.key, []).append(row)
    for alike in groups.values():
        values = [row.value for row in alike]
        mean = fmean(values)
        spread = round((max(values) - min(values)) / (mean or 1), 4) if len(values) > 1 else alike[0].spread
        yield alike[0].model_copy(update={"value": float(f"{median(values):.5g}"), "spread": spread})


def averaged_curves(samples: Iterable[Curve]) -> Iterator[Curve]:
    groups: dict[tuple[str, ...], list[Curve]] = {}
    for curve in samples:
        groups.setdefault(curve.key, []).append(curve)
    for _, alike in sorted(groups.items()):
        points = {size: float(f"{median(each.points[size] for each in alike):.4g}") for size in alike[0].points}
        yield alike[0].model_copy(update={"points": points})


def load(path: Path) -> Bench:
    return load_as(Bench, path, FILE)


def save(bench: Bench, folder: Path) -> None:
    save_as(bench, folder / FILE)
