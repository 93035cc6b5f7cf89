"""Draws the README's picture, from results/bench.json and the reference kernel's verdicts."""

from pathlib import Path

import verdicts

from dmagate.bench import rows
from dmagate.host import cache
from dmagate.machine.tables import DEVICES
from dmagate.reports import figures
from dmagate.results.model import Cell, Results

FILE = verdicts.FILE.with_name("figures") / "exposure-cost.svg"


def _data() -> tuple[rows.Bench, Results]:
    bench = rows.load(verdicts.FILE.parent)
    cells = [
        Cell.model_construct(**place._asdict(), verdict=entry.verdict)
        for place, entry in verdicts.load().items()
        if place.series == verdicts.REFERENCE and DEVICES[place.device].default
    ]
    return bench, Results.model_construct(kernel=bench.kernel, cells=cells)


def stamp() -> str:
    """Of all that the picture is made from. Its own bytes vary with matplotlib's version and the host's fonts."""
    bench, found = _data()
    shown = repr([(row.key, row.value) for row in bench.rows]), repr([(c.protection, c.verdict) for c in found.cells])
    return f"<!-- drawn from {cache.key(*shown, Path(figures.__file__))} -->"


if __name__ == "__main__":
    if not FILE.exists() or stamp() not in FILE.read_text():
        FILE.write_text(f"{figures.exposure_against_cost(*_data())}{stamp()}\n")
