"""All of the guest's kallsyms, to name the code at an address."""

import re
from bisect import bisect_right
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from operator import itemgetter
from typing import NamedTuple

MAX_FUNCTION = 1 << 17  # what lies further from any symbol is generated code, such as a BPF filter
PADDING = ("__pfx_", "__cfi_", "$")  # the last marks code and data in an arm64 module
CODE = re.compile(r"^([0-9a-f]{16}) [tTwW] (\S+)(?:\s+\[(\S+)\])?$", re.M)

Line = tuple[int, str, str]  # a symbol's address, label and module
_start: Callable[[Line], int] = itemgetter(0)


def is_entry(label: str) -> bool:
    """The compiler may give a function a suffix, but a .cold or .part piece is not its entry."""
    return not {"cold", "part"} & set(label.split(".")[1:])


def is_whole(label: str) -> bool:
    """LTO only renames a function. Any other suffix marks a piece, or a copy that may take other arguments."""
    return bool(re.fullmatch(r"\w+(\.(llvm|lto_priv)\.\d+|\.\d+)?", label))


class Symbol(NamedTuple):
    start: int
    end: int
    label: str  # with the compiler's suffix
    module: str

    @property
    def function(self) -> str:
        return self.label.partition(".")[0]


class Symbols:
    def __init__(self, kallsyms: str) -> None:
        # The padding before each function has a symbol too, which doubles their number.
        lines = (line for line in CODE.findall(kallsyms) if not line[1].startswith(PADDING))
        self._index((int(address, 16), label, module) for address, label, module in lines)

    def _index(self, lines: Iterable[Line]) -> None:
        """A kernel has tens of thousands, and a cell looks up only a few, so no `Symbol` is made here."""
        self.lines = sorted(filter(_start, lines), key=_start)

    def symbol(self, line: Line) -> Symbol:
        """Several names for one address all end where the next address begins."""
        start, label, module = line
        after = bisect_right(self.lines, start, key=_start)
        end = _start(self.lines[after]) if after < len(self.lines) else 1 << 64
        return Symbol(start, min(end, start + MAX_FUNCTION), label, module)

    @cached_property
    def all(self) -> list[Symbol]:
        return list(map(self.symbol, self.lines))

    @cached_property
    def _by_function(self) -> dict[str, list[Line]]:
        found: dict[str, list[Line]] = {}
        for line in self.lines:
            found.setdefault(line[1].partition(".")[0], []).append(line)
        return found

    @cached_property
    def bases(self) -> dict[str, int]:
        """Where the code of each module begins, and under "" the kernel's. KASLR moves each as a whole."""
        found = {module: start for start, _, module in reversed(self.lines)}
        return found | {"": min(self.entries_of("_stext"), default=found.get("", 0))}

    def labelled(self, wanted: Callable[[str], object]) -> list[Symbol]:
        """The symbols whose label is `wanted`."""
        return [self.symbol(line) for line in self.lines if wanted(line[1])]

    def named(self, function: str) -> list[Symbol]:
        return list(map(self.symbol, self._by_function.get(function, ())))

    def entries_of(self, function: str) -> set[int]:
        return {start for start, label, _ in self._by_function.get(function, ()) if is_entry(label)}

    def at(self, address: int) -> Symbol | None:
        if not (place := bisect_right(self.lines, address, key=_start)):
            return None
        before = self.symbol(self.lines[place - 1])
        return before if address < before.end else None

    def ranges(self, patterns: Mapping[int, str]) -> list[tuple[int, int, int]]:
        """The start and end of each function that one of the patterns matches, with that one's key."""
        compiled = [(kind, re.compile(pattern).fullmatch) for kind, pattern in patterns.items()]
        names = ((name, kind) for kind, matches in compiled for name in filter(matches, self._by_function))
        symbols = ((self.symbol(line), kind) for name, kind in names for line in self._by_function[name])
        return sorted({(symbol.start, symbol.end, kind) for symbol, kind in symbols})

    def entries(self, *patterns: str) -> list[int]:
        """Where the functions start that match the first pattern that any matches."""
        for matches in (re.compile(pattern).fullmatch for pattern in patterns):
            if found := {start for name in filter(matches, self._by_function) for start in self.entries_of(name)}:
                return sorted(found)
        return []

    def name(self, address: int) -> str:
        symbol = self.at(address)
        return symbol.function if symbol else "(unknown)"


def at_addresses(lines: Iterable[Line]) -> Symbols:
    (made := Symbols(""))._index(lines)
    return made
