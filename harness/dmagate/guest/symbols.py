"""All of the guest's kallsyms, to name the code at an address."""

import re
from bisect import bisect_right
from collections.abc import Iterable, Mapping
from itertools import pairwise
from operator import itemgetter
from typing import NamedTuple

MAX_FUNCTION = 1 << 17  # what lies further from any symbol is generated code, such as a BPF filter
PADDING = ("__pfx_", "__cfi_", "$")  # the last marks code and data in an arm64 module
CODE = re.compile(r"^([0-9a-f]{16}) [tTwW] (\S+)(?:\s+\[(\S+)\])?$", re.M)


def is_entry(label: str) -> bool:
    """The compiler may give a function a suffix, but a .cold or .part piece is not its entry."""
    return not {"cold", "part"} & set(label.split(".")[1:])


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

    def _index(self, symbols: Iterable[tuple[int, str, str]]) -> None:
        lines = sorted(symbols, key=itemgetter(0))
        # Of several names for one address, the last has its end.
        ends = dict(pairwise([*(start for start, _, _ in lines), 1 << 64]))
        self.all = [
            Symbol(start, min(ends[start], start + MAX_FUNCTION), label, module)
            for start, label, module in lines
            if start
        ]
        self._by_function: dict[str, list[Symbol]] = {}
        for symbol in self.all:
            self._by_function.setdefault(symbol.function, []).append(symbol)

    def entries_of(self, function: str) -> set[int]:
        return {symbol.start for symbol in self._by_function.get(function, ()) if is_entry(symbol.label)}

    def at(self, address: int) -> Symbol | None:
        place = bisect_right(self.all, address, key=lambda symbol: symbol.start)
        return self.all[place - 1] if place and address < self.all[place - 1].end else None

    def ranges(self, patterns: Mapping[int, str]) -> list[tuple[int, int, int]]:
        """The start and end of each function that one of the patterns matches, with that one's key."""
        compiled = [(kind, re.compile(pattern).fullmatch) for kind, pattern in patterns.items()]
        return sorted({(s.start, s.end, kind) for s in self.all for kind, matches in compiled if matches(s.function)})

    def entries(self, *patterns: str) -> list[int]:
        """Where the functions start that match the first pattern that any matches."""
        for matches in (re.compile(pattern).fullmatch for pattern in patterns):
            if found := {start for name in filter(matches, self._by_function) for start in self.entries_of(name)}:
                return sorted(found)
        return []

    def name(self, address: int) -> str:
        symbol = self.at(address)
        return symbol.function if symbol else "(unknown)"


def at_addresses(symbols: Iterable[tuple[int, str, str]]) -> Symbols:
    """From the address, label and module of each."""
    (made := Symbols(""))._index(symbols)
    return made
