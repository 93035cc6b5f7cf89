"""Gives the plugin's events the names of their functions."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntFlag

from dmagate.audit import polling
from dmagate.audit.model import Kind, Memory
from dmagate.guest.symbols import Symbols
from dmagate.machine.plugins import Event, Site

KINDS: tuple[Kind, ...] = ("double-read", "pointer-exposed", "pointer-trusted")
LOAN = len(KINDS)  # the plugin's number for the event of a page being mapped


class Flag(IntFlag):
    """Why the device could reach some bytes, and what they are. audit.h describes each."""

    INSIDE = 1
    UNBOUNDED = 2
    BESIDE = 4
    LATE = 8
    WRITABLE = 16
    DATA = 32
    SHARED_INFO = 64
    AT_MAP = 128
    IN_REACH = INSIDE | UNBOUNDED | BESIDE | LATE


@dataclass(frozen=True)
class Code:
    pc: int
    function: str


@dataclass(frozen=True)
class MapSite:
    """How a page came to be in reach: the function that mapped it, and with what rights."""

    lender: str
    writable: bool

    def __str__(self) -> str:
        return f"{self.lender}, {'writable' if self.writable else 'read-only'}"


@dataclass(frozen=True)
class Sighting:
    """One instruction doing one thing, any number of times."""

    kind: Kind
    memory: Memory
    code: Code
    earlier: Code | None  # had the bytes before a double read
    route: MapSite
    flags: Flag
    count: int = 1
    polled: bool = False  # a second read of a word that is polled
    probing: bool = False  # not seen again once the driver was bound

    def has(self, flags: Flag) -> bool:
        return bool(self.flags & flags)


@dataclass(frozen=True)
class Seen:
    """All that the plugin saw. A sighting that was not in reach is no finding, but may be in another run."""

    sightings: Sequence[Sighting]
    loans: Sequence[tuple[MapSite, Flag]] = ()
    late_unmaps: bool = False


def of(
    events: Sequence[Event], sites: Sequence[Site], symbols: Symbols, counts_when_bound: Sequence[int], late: bool
) -> Seen:
    def code(site: int) -> Code:
        return Code(sites[site].pc, symbols.name(sites[site].pc))

    sightings, loans, polls = [], [], polling.Polls(events, sites)
    for number, event in enumerate(events):
        flags = Flag(event.flags & ~polling.AT_ONCE)
        route = MapSite(code(event.lender).function, Flag.WRITABLE in flags)
        if event.kind == LOAN:
            loans.append((route, flags))
        elif not polls.excuse(event):
            sighting = Sighting(
                KINDS[event.kind],
                "coherent" if event.address else "streaming",
                code(event.site),
                code(event.earlier_site) if event.earlier_site else None,
                route,
                flags,
                event.count,
                polled=polls.concern(event),
                probing=number < len(counts_when_bound) and counts_when_bound[number] == event.count,
            )
            sightings.append(sighting)
    return Seen(sightings, loans, late)
