"""The command that runs one cell again, from any folder, and judges it as its run did."""

import shlex
import shutil
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from dmagate.cell.plan import CellKey
from dmagate.cell.work import Setup
from dmagate.cli import additions
from dmagate.results.model import JUDGED, Results


@dataclass(frozen=True)
class Repeater:
    setup: Setup
    kernel: Sequence[Path]
    paths: Mapping[str, Sequence[Path] | None]  # by option
    values: Mapping[str, object]  # by option; one that is false is left out
    out: Path
    baseline: Path | None
    results: Results
    words: Sequence[object] = ("run",)  # the subcommand, with the options that only it has

    @cached_property
    def _start(self) -> list[object]:
        """The program has its whole path unless the PATH leads to it."""
        ours, found = Path(sys.executable).with_name("dmagate"), shutil.which("dmagate")
        program = ours if ours.is_file() and not (found and ours.samefile(found)) else "dmagate"
        given: list[tuple[str, object]] = [
            (name, path.absolute()) for name, paths in self.paths.items() for path in paths or ()
        ]
        given += [(name, value) for name, value in self.values.items() if value]
        return [program, *self.words, *(word for pair in given for word in pair)]

    def _baseline_for(self, key: CellKey) -> list[object]:
        """One that did not judge the cell played no part in its verdict, and would keep it from being judged alone."""
        recorded = self.results.terms.baseline if self.results.terms else None
        earlier = recorded.cells.get(key.id) if recorded else None
        if not self.baseline or not earlier or earlier.in_force is False:
            return []
        judged = {earlier.verdict, *(each.verdict for each in earlier.variants.values())} & {*JUDGED}
        return ["--baseline", self.baseline.absolute()] if judged else []

    def command(self, key: CellKey) -> str:
        cell = ["-p", key.protection, "-d", key.device, "--iommu", key.iommu, "-k", key.id]
        parts = additions.needed_by(self.setup.spec_of(key), self.kernel)
        kernel = (word for part in parts for word in ("--kernel", part.absolute()))
        words = [*self._start, *kernel, *self._baseline_for(key), *cell, "--out", self.out.absolute() / "repeat"]
        return shlex.join(map(str, words))
