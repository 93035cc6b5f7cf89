"""Fits machine.toml's constants to the points that paper.toml allows, from a bench.json, and prints them.

It never reads a point that is held back.
"""

import math
import sys
from collections.abc import Sequence
from pathlib import Path

from dmagate.bench import experiments, hardware, paper, rows
from dmagate.bench.hardware import Hardware
from dmagate.machine.tables import OFF

# In this order: the figure, metric and protection of the points ("" for any), and the constants with their ranges
STAGES = (
    (
        ("4", "throughput", ""),
        {
            "cycles_per_instruction": (0.25, 2),
            "cycles_per_copied_byte": (0.01, 1),
            "cycles_per_miss": (1, 200),
            "cycles_per_invalidation": (100, 10_000),
        },
    ),
    (("6", "throughput", "deferred"), {"duplex_overlap": (0.01, 1)}),
    (("", "throughput", "strict"), {"cycles_per_contender": (0.01, 1000)}),
    (("5a", "cpu_use", "off"), {"unbatched_cycles_per_byte": (0.01, 5)}),
)
STEPS, ROUNDS = 24, 10


def _error(bench: rows.Bench, machine: Hardware, figure: str, metric: str, protection: str) -> float:
    """The sum of the squares of the logarithms of ours over theirs: for `off` itself, and else as multiples of it."""
    modelled, total = experiments.modelled(bench.rows, bench.curves, machine), 0.0
    for series in (each for each in paper.SERIES if each.figure.startswith(figure) and each.metric == metric):
        errors = {}
        for label in series.sets:
            if not (row := series.row_of(label, modelled)):
                sys.exit(f"the bench lacks {series.workload} under {label}")
            errors[label] = math.log(row.value / series.values[label])
        for label in (label for label in errors if protection in ("", label)):
            total += (errors[label] - (0 if label == OFF else errors[OFF])) ** 2
    return total


def _between(low: float, high: float) -> Sequence[float]:
    return [float(f"{low * (high / low) ** (step / STEPS):.3g}") for step in range(STEPS + 1)]


def fit(bench: rows.Bench) -> dict[str, float]:
    """One constant at a time, on a grid that narrows round the best so far."""
    bench = bench.model_copy(update={"rows": [row for row in bench.rows if row.workload.startswith("offload.")]})
    bench.curves = [curve for curve in bench.curves if curve.workload.startswith("offload.")]
    found = {name: math.sqrt(low * high) for _, ranges in STAGES for name, (low, high) in ranges.items()}
    for points, ranges in STAGES:
        for number in range(ROUNDS if len(ranges) > 1 else 3):
            for name, (low, high) in ranges.items():
                reach = 1.3 if number else math.inf
                errors = {
                    value: _error(bench, hardware.of_the_paper().model_copy(update=found | {name: value}), *points)
                    for value in _between(max(low, found[name] / reach), min(high, found[name] * reach))
                }
                found[name] = min(errors, key=errors.__getitem__)
    return found


if __name__ == "__main__":
    for constant, fitted in fit(rows.load(Path(sys.argv[1]))).items():
        print(f"{constant} = {fitted:g}")
