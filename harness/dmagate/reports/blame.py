"""Reads call traces and the kernel's reports for the line to blame, and shortens each to one line."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby, takewhile

from dmagate.gate.cases import Case, Status
from dmagate.guest.causes import LIBRARIES
from dmagate.guest.traces import CANARY
from dmagate.machine.tables import Weakness
from dmagate.reports.evidence import Evidence
from dmagate.reports.topic import Fact

FRAME = re.compile(r"(\? )?\b(\w+)[\w.]*\+0x[0-9a-f]+(?:/0x[0-9a-f]+)?(?: \[(\w+)\])?(?: (.+):(\d{1,9}))?$")
# They print a bug report, and are no part of the bug.
REPORTING = re.compile(
    r"_*(dump_stack|show_|print_|report_bug|die|oops_|warn$|warn_slowpath|handle_bug|(asm_)?exc_|"
    r"(kasan|asan|kcsan|ubsan|kfence)_|skb_panic)"
)
WHICH_RAN = "which ran"
MAPPED, UNMAPPED, FREED, MISUSED = "mapped by", "unmapped by", "freed by", "the wrong unmap"
READ = "read by"  # a false value
# The traces that show where a missing unmap belongs
HINTS = "the same code allocated again for", "the loan next to it was unmapped by"
MAX_FRAMES, MAX_TRACES = 7, 4


@dataclass(frozen=True)
class Frame:
    function: str
    module: str
    file: str
    line: int

    def __str__(self) -> str:
        module = f" [{self.module}]" if self.module else ""
        return f"{self.function}{module}" + (f", {self.file}:{self.line}" if self.file else "")

    def is_near(self, other: "Frame") -> bool:
        """It seems to be of the same driver."""
        ours, theirs = ((at.module, at.file, at.function.strip("_").partition("_")[0]) for at in (self, other))
        return any(one and one == another for one, another in zip(ours, theirs, strict=True))


def _frames(lines: Iterable[str]) -> list[Frame]:
    """Those that are certain, up to dmagate's own module, which only stands in for a driver."""
    found = (match for line in lines if (match := FRAME.search(line)) and not match[1])
    frames = (Frame(each[2], each[3] or "", each[4] or "", int(each[5] or 0)) for each in found)
    theirs = groupby(takewhile(lambda at: at.module != CANARY, frames), lambda at: at.function)
    return [next(alike) for name, alike in theirs if not REPORTING.match(name)]


def _chain(frames: Sequence[Frame], *start: str) -> str:
    return " < ".join([*start, *list(dict.fromkeys(each.function for each in frames))[:MAX_FRAMES]])


class Blame:
    """Of a cause or a cell."""

    def __init__(self, case: Case) -> None:
        self._breach, self._report = case.breach, list[Frame]()
        traces: Mapping[str, list[str]] = case.breach.traces if case.breach else {}
        weakness = case.breach.weakness if case.breach else None
        if case.cell:
            shown, weakness = Evidence.of(case.cell, "traces", "report"), case.cell.weakness
            traces, self._report = shown.traces, _frames(shown.report)
        # A stray report is another matter than the exposure that fails the cell.
        self._aside = case.status is Status.FAILS and bool(case.cell and case.cell.stray_report)
        # Memory that outlives its unmap is the unmap's fault. All else was wrong from the map on.
        ends = (UNMAPPED, MAPPED) if weakness in (Weakness.WINDOW, Weakness.UNMAPPED) else (MAPPED, UNMAPPED)
        order = MISUSED, FREED, READ, *ends, ""
        titles = sorted(traces, key=lambda title: ("(path" in title, [*map(title.startswith, order)].index(True)))
        # A loan that was never unmapped is no fault of its map.
        self._hints = [] if UNMAPPED in traces else [title for title in HINTS if traces.get(title)]
        self._traces = {title: traces[title] for title in titles if traces[title]}

    def _callers(self, title: str) -> list[Frame]:
        return [each for each in _frames(self._traces.get(title, ())) if not LIBRARIES.match(each.function)]

    @property
    def frames(self) -> list[Frame]:
        """The most suspect first."""
        found = [frame for title in self._traces for frame in self._callers(title)]
        if FREED in self._traces and (owner := self._callers(MAPPED)[:1]):  # the allocator's own frames come first
            found = [*filter(owner[0].is_near, found), *found]
        return found if self._aside else [*self._report, *found]

    def agrees(self, other: "Blame") -> bool:
        """In the line, in the likeliest trace, and in what that ran."""
        return not other._report and list(self.facts())[:3] == list(other.facts())[:3]

    def facts(self) -> Iterator[Fact]:
        if frames := self.frames:
            yield Fact("at" if self._report and not self._aside else "called at", str(frames[0]))
        elif any(f"[{CANARY}]" in line for lines in self._traces.values() for line in lines):
            yield Fact("called at", "dmagate's own module, so the fault lies within the call")
        elif self._breach and self._traces:
            yield Fact("called at", self._breach.function)
        if self._report:
            yield Fact("reported in", _chain(self._report))
        chains: dict[str, tuple[str, str]] = {}  # several paths may look alike
        first = [title for title in (MISUSED, FREED) if title in self._traces]
        for title in dict.fromkeys([*first, *self._hints, *self._traces]):
            head, *rest = self._traces[title]
            call, _, inside = head.partition(f", {WHICH_RAN} ")
            if (frames := _frames(rest)) or not any(chain.startswith(call) for chain in chains):
                chains.setdefault(_chain(frames, call), (title, inside))
        for place, (chain, (title, inside)) in enumerate(list(chains.items())[:MAX_TRACES]):
            yield Fact(title, chain)
            # Only the monitor knows at which call the rule broke.
            if inside and not self._hints and place < (1 if self._breach else 2):
                yield Fact(WHICH_RAN, inside)
