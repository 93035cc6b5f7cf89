"""Finds the functions of the tested code in a guest's kallsyms."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from dmagate.architectures import Architecture
from dmagate.builds import cross
from dmagate.errors import SetupError
from dmagate.guest.symbols import Line, Symbols
from dmagate.host import commands
from dmagate.kernels.kernel import Kernel
from dmagate.machine.code import Unit
from dmagate.results.coverage import Role

GAP = 24  # functions in a row whose names tell nothing, after which a unit has ended
# What a macro makes for each tracepoint, and the trampolines of static calls
GENERATED = ("__traceiter_", "__probestub_", "__bpf_trace_", "perf_trace_", "trace_event_", "trace_raw_out", "__SCT")


class Function(NamedTuple):
    """One symbol. The compiler may have cut a function of the source into several."""

    unit: str
    module: str
    label: str
    offset: int  # from the first function of its module, or from _stext
    size: int
    file: str  # if its object tells

    @property
    def name(self) -> str:
        return self.label.partition(".")[0]


@cache
def _objects(build: Path) -> list[str]:
    """Those that are built in, by their paths in the build folder."""
    listed = commands.output([commands.tool("ar"), "t", "vmlinux.a"], cwd=build).split()
    return [name for name in listed if name.endswith(".o")]


def _defined(build: Path, unit: Unit, architecture: Architecture) -> dict[str, set[str]]:
    """The labels of a unit's functions, by source file."""
    objects = [name for name in _objects(build) if unit.owns(f"{name[:-2]}.c")]
    found: dict[str, set[str]] = defaultdict(set)
    if objects:
        listed = commands.output([cross.tool(architecture, "nm"), "--portability", "-A", *objects], cwd=build)
        for stem, label in re.findall(r"^(\S+)\.o: (\S+) [tT] ", listed, re.M):
            found[f"{stem}.c"].add(label)
    return found


def _by_objects(defined: Mapping[str, set[str]], places: Mapping[str, list[int]]) -> dict[int, str]:
    """Of the functions with one name, a file's is the one that lies nearest to its others."""
    found = {}
    for file, labels in defined.items():
        choices = [places[label] for label in labels if label in places]
        sure = [each[0] for each in choices if len(each) == 1]
        for each in choices if sure else ():
            found[min((min(abs(at - other) for other in sure), at) for at in each)[1] if each[1:] else each[0]] = file
    return found


def _grown(labels: Sequence[str], start: int, step: int, fits: Callable[[str], object], ends: re.Pattern[str]) -> int:
    last = at = start
    while 0 <= (at := at + step) < len(labels) and abs(at - last) <= GAP and not ends.match(labels[at]):
        if fits(labels[at]):
            last = at
    return last


def _by_names(unit: Unit, labels: Sequence[str], places: Mapping[str, list[int]]) -> set[int]:
    fits, found = re.compile(f"_*({unit.names})").match, set[int]()
    backward, forward = (re.compile(f"_*({each or '$'})") for each in (unit.after or unit.not_names, unit.not_names))

    def around(start: int) -> range:
        last = start if labels[start] == unit.until else _grown(labels, start, 1, fits, forward)
        return range(_grown(labels, start, -1, fits, backward), last + 1)

    if unit.holds:
        found.update(*(around(at) for name in unit.holds.split("|") for at in places.get(name, ())))
    else:
        runs: list[range] = []
        for at, label in enumerate(labels):
            if not (runs and at in runs[-1]) and fits(label):
                runs.append(around(at))
        found.update(max(runs, key=lambda run: sum(bool(fits(labels[at])) for at in run), default=()))
    # Code that is unlikely to run may lie in a stretch of its own.
    cold = sorted(each[0] for at in found if len(each := places.get(f"{labels[at]}.cold", [])) == 1)
    return found.union(cold, *(range(one, other) for one, other in pairwise(cold) if other - one <= GAP))


def _built_in(symbols: Symbols) -> list[Line]:
    """Less the code of the boot, which is gone by the time that a guest can be asked."""
    lines = [line for line in symbols.lines if not line[2] and not line[1].startswith(GENERATED)]
    end = min(symbols.entries_of("_etext"), default=1 << 64)
    return [line for line in lines if line[0] < end]


def functions_of(units: Sequence[Unit], symbols: Symbols, kernel: Kernel) -> Iterator[Function]:
    core, bases, places = _built_in(symbols), symbols.bases, defaultdict[str, list[int]](list)
    labels, loaded = [label for _, label, _ in core], [line for line in symbols.lines if line[2]]
    for at, label in enumerate(labels):
        places[label].append(at)
    taken: set[int] = set()
    # The DMA layer lies between the IOMMUs' drivers, and has the least telling names.
    for unit in sorted(units, key=lambda each: each.role is Role.DMA):
        files = {}
        if kernel.vmlinux and kernel.vmlinux.with_name("vmlinux.a").is_file():
            with suppress(SetupError):  # the objects have been deleted, or hold LTO's bytecode
                files = _by_objects(_defined(kernel.vmlinux.parent, unit, kernel.architecture), places)
        if not files and (unit.holds or unit.name not in bases):
            files = dict.fromkeys(_by_names(unit, labels, places) - taken, "")
        taken.update(files)
        found = [(core[at], file) for at, file in files.items()]
        for line, file in (*found, *((line, "") for line in loaded if line[2] in unit.modules)):
            start, end, label, module = symbols.symbol(line)
            if not label.startswith(GENERATED):
                yield Function(unit.name, module, label, start - bases[module], end - start, file)
