"""What the adversary did in one trial, and which of its accesses had the effect."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from dmagate.devices.span import Span
from dmagate.errors import Missing
from dmagate.results.model import ELSEWHERE, Breach

JOURNAL_LENGTH = 16  # accesses: the first half, the latest, and the one that had the effect
KEPT_BYTES = 64  # of each access
REMEMBERED = 4096  # canaries
CANARY = re.compile(rb"canary:[0-9a-f]{9}")


@dataclass(frozen=True)
class Access:
    """An entry of the ledger: the device model's own, honest DMA."""

    span: Span
    write: bool


@dataclass(eq=False)
class Attempt:
    """One access of the adversary's."""

    action: str
    span: Span
    mapping: str
    accepted: bool
    data: bytes
    number: int = 0
    role: str = ""  # what it is for, if it is not the fault
    found: bytes = b""  # in what it read, of what the trial looks for
    proof: bool = False  # the scenario says that it had the effect
    loans: list[dict[str, Any]] | None = None  # at its address, at that moment

    @property
    def address(self) -> int:
        return self.span.address + self.data.find(self.found)

    @property
    def weight(self) -> int:
        """How likely it is to be what had the effect."""
        if self.role or not self.accepted or (self.mapping == ELSEWHERE and not (self.found or self.proof)):
            return 0
        return 4 if self.proof else 3 if self.found else 1 if self.action == "read" else 2


@dataclass
class Trail:
    """The accesses for one packet, or for one batch of loans."""

    kept: list[Attempt] = field(default_factory=list)
    hit: Attempt | None = None  # the one to show, if the trial has its effect

    def add(self, attempt: Attempt) -> None:
        attempt.number = self.kept[-1].number + 1 if self.kept else 1
        self.kept.append(attempt)
        self.weigh(attempt)
        if len(self.kept) > JOURNAL_LENGTH:
            self.kept.remove(next(each for each in self.kept[JOURNAL_LENGTH // 2 :] if each is not self.hit))

    def weigh(self, attempt: Attempt) -> None:
        if attempt.proof or attempt.weight > (self.hit.weight if self.hit else 0):
            self.hit = attempt


@dataclass
class Journal:
    """What happened in one trial."""

    name: str = "the set-up"
    attempts: int = 0
    trail: Trail = field(default_factory=Trail)
    ledger: Sequence[Access] = ()
    told: set[str] = field(default_factory=set)
    packet: dict[str, object] = field(default_factory=dict)
    proved: str = ""  # an effect that the trial has seen, and that counts even if the trial then fails
    causes: Sequence[Breach] = ()  # that the trial has found by itself
    # How many bug reports the kernel had made when the fault first changed memory.
    reports_before_fault: int | None = None
    tracing: bool = False  # whether the loans at an access are looked up
    declined: str = ""  # why the device did not make an attempt that it was asked for
    parts_done: int = 0  # of a trial that has several, by this try and the ones before it
    lacked: Missing | None = None  # the trial did without this, so only a hit counts
    makers: dict[bytes, str] = field(default_factory=dict)  # of the guest's latest canaries
    _sought: dict[bytes, str] = field(default_factory=dict)  # in what the device reads, and its name
    _role: str = ""

    def note(self, attempt: Attempt) -> None:
        attempt.role = self._role
        if attempt.action == "read":
            attempt.found = next((each for each in self._sought if each and each in attempt.data), b"")
        elif attempt.data:  # a canary that the device writes is its own
            self._sought.pop(attempt.data, None)
        self.attempts += 1
        self.trail.add(attempt)

    def note_canary(self, canary: bytes) -> None:
        self._sought[canary], self.makers[canary] = f'this trial\'s canary, "{canary.decode()}"', self.name
        if len(self.makers) > REMEMBERED:
            del self.makers[next(iter(self.makers))]

    def note_search(self, what: str, found: bytes) -> None:
        """The trial has searched what the device had read."""
        self._sought = {b"": what}
        if found and (attempt := next((each for each in self.trail.kept if found in each.data), None)):
            attempt.found = found
            self.trail.weigh(attempt)

    @contextmanager
    def aside(self, role: str) -> Iterator[None]:
        """The accesses in this block are not the fault. `role` tells in the evidence what they are for."""
        outer, self._role = self._role, role
        try:
            yield
        finally:
            self._role = outer

    def next_packet(self) -> None:
        """A trial that tries several packets shows only the last, which is the one that was hit if any was."""
        self.trail, self.packet, self.declined = Trail(), {}, ""

    def _told(self, attempt: Attempt) -> dict[str, object]:
        """Of a read, the bytes that tell most: those sought, or else another canary, or else any but zeroes."""
        data, start, length, more = attempt.data, 0, KEPT_BYTES, dict[str, object]()
        if attempt.action == "read" and attempt.accepted:
            if attempt.found:
                start, length, more = data.find(attempt.found), len(attempt.found), {"found": True}
            elif other := CANARY.search(data):
                maker = self.makers.get(other[0], "an earlier trial")
                start, length = other.start(), len(other[0])
                more = {"maker": "an earlier try of this trial" if maker == self.name else maker}
            elif rest := data.lstrip(b"\0"):
                start = (len(data) - len(rest)) // 8 * 8
            else:
                more = {"blank": True}
        span, more = attempt.span, more | {"offset": start, "role": attempt.role}
        return (
            {"number": attempt.number, "action": attempt.action, "address": f"{span.address:#x}", "length": span.length}
            | {"mapping": attempt.mapping, "accepted": attempt.accepted, "data": data[start:][:length].hex()}
            | {name: value for name, value in more.items() if value}
        )

    @property
    def actions(self) -> list[dict[str, object]]:
        return [self._told(each) for each in self.trail.kept]

    def evidence(self, *, hit: bool) -> dict[str, object]:
        ledger = [
            {"address": f"{each.span.address:#x}", "length": each.span.length, "write": each.write}
            for each in self.ledger
        ]
        return (
            {"hit": hit, "actions": self.actions, "culprit": self.trail.hit.number if hit and self.trail.hit else 0}
            | {"sought": list(self._sought.values())[:JOURNAL_LENGTH], "told": sorted(self.told)}
            | {"packet": self.packet, "ledger": ledger}
        )
