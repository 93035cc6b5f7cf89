"""Adds up what a run's guests have run."""

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from posixpath import normpath

from dmagate.builds import elf
from dmagate.errors import SetupError
from dmagate.guest import lines
from dmagate.guest.coverage import CALLEES, Sample
from dmagate.guest.extents import Function
from dmagate.host import progress
from dmagate.kernels.kernel import Kernel
from dmagate.machine.code import UNITS
from dmagate.results.coverage import Covered, Role, Tally

Place = tuple[Function, int]  # with an offset in it


class Coverage:
    """All samples are added before anything is asked."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.functions: dict[Function, None] = {}
        self._blocks: dict[str, set[tuple[int, int]]] = defaultdict(set)
        self._calls: dict[str, dict[int, str]] = defaultdict(dict)

    def add(self, sample: Sample) -> None:
        self.functions |= dict.fromkeys(sample.functions)
        for module, blocks in sample.blocks.items():
            self._blocks[module].update(blocks)
            self._calls[module] |= sample.calls[module]

    @cached_property
    def _stretches(self) -> dict[str, list[int]]:
        """By module: where each stretch of code that ran begins and ends, in turn."""
        found: dict[str, list[int]] = defaultdict(list)
        for module, blocks in self._blocks.items():
            for start, size in sorted(blocks):
                if (edges := found[module]) and start <= edges[-1]:
                    edges[-1] = max(edges[-1], start + size)
                else:
                    edges += [start, start + size]
        return found

    def ran(self, function: Function, at: int | None = None) -> bool:
        """The byte at this offset, or else any of it."""
        edges, first = self._stretches[function.module], function.offset + (at or 0)
        last = first if at is not None else first + function.size - 1
        return bool((before := bisect_right(edges, first)) % 2) or bisect_right(edges, last) > before

    def frames(self, places: Iterable[Place]) -> dict[Place, list[lines.SourceFrame]]:
        """For those that have debug information."""
        asked = {(f, at): (f.module, f.label, at) if f.module else ("", "_stext", f.offset + at) for f, at in places}
        try:
            return lines.source_frames(self.kernel, asked)
        except SetupError as error:
            progress.console.print(f"Note: the coverage has no files and lines, as {error}")
            return {}

    def _sites(self) -> Iterator[tuple[Place, str]]:
        by_module: dict[str, list[Function]] = defaultdict(list)
        for function in sorted(self.functions, key=lambda each: each.offset):
            by_module[function.module].append(function)
        files = dict(lines.modules_of(self.kernel)) if self.kernel.architecture.veneers else {}
        for module, functions in by_module.items():
            calls, starts = self._calls[module], [each.offset for each in functions]
            if module in files:
                labelled = {each.label: each.offset for each in functions}
                listed = elf.references(files[module], CALLEES)
                calls = {labelled[label] + at: callee for label, at, callee in listed if label in labelled}
            for offset, callee in calls.items():
                function = functions[bisect_right(starts, offset) - 1]
                if 0 <= offset - function.offset < function.size:
                    yield (function, offset - function.offset), callee

    def by_unit(self) -> dict[str, Covered]:
        functions: dict[str, dict[str, list[Place]]] = defaultdict(lambda: defaultdict(list))
        calls: dict[str, dict[str, Place]] = defaultdict(dict)
        for function in sorted(self.functions, key=lambda each: each.label):  # a function's entry, then its pieces
            functions[function.unit][function.name].append((function, 0))
        for (function, at), callee in self._sites():
            calls[function.unit][f"{function.label}+{at:#x} {callee}"] = function, at
        found, missed = {}, dict[Place, list[tuple[str, str]]]()
        for unit, named in functions.items():
            ran = (name for name, pieces in named.items() if any(self.ran(each) for each, _ in pieces))
            made = (name for name, place in calls[unit].items() if self.ran(*place))
            role = UNITS[unit].role if unit in UNITS else Role.DRIVER
            found[unit] = new = Covered(role=role, functions=Tally.of(ran, named), calls=Tally.of(made, calls[unit]))
            for name in (*new.functions.not_run, *new.calls.not_run):
                missed.setdefault(calls[unit].get(name) or named[name][0], []).append((unit, name))
        for place, frames in self.frames(missed).items():
            own = min(frames, key=lambda each: each.file.endswith(".h")) if place[1] else frames[-1]
            for unit, name in missed[place]:
                found[unit].lines[name] = f"{_in_tree(own.file)}:{own.line}"
        return dict(sorted(found.items(), key=lambda each: (list(Role).index(each[1].role), each[0])))


def _in_tree(file: str) -> str:
    return re.sub(r"^.*?/(?=drivers/|kernel/dma/|include/)", "", normpath(file))
