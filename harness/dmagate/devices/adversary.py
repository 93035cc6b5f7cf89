"""The hostile device: reads and writes through the IOMMU, and keeps a journal of what it tried."""

from base64 import b64decode, b64encode
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from dmagate.devices.observer import Observer, Route
from dmagate.devices.span import Span
from dmagate.errors import Inconclusive, Missing
from dmagate.machine.spec import SLOTS
from dmagate.machine.vm import Machine

JOURNAL_LENGTH = 16
KEPT_BYTES = 64  # of each access


@dataclass(frozen=True)
class Access:
    """An entry of the ledger: the device model's own, honest DMA."""

    span: Span
    write: bool


@dataclass
class Journal:
    """What happened in one trial."""

    attempts: int = 0
    actions: deque[dict[str, object]] = field(default_factory=lambda: deque(maxlen=JOURNAL_LENGTH))
    ledger: Sequence[Access] = ()
    told: set[str] = field(default_factory=set)
    packet: dict[str, object] = field(default_factory=dict)
    proved: str = ""  # an effect that the trial has seen, and that counts even if the trial then fails
    # How many bug reports the kernel had made when the fault first changed memory.
    reports_before_fault: int | None = None
    tracing: bool = False  # whether `hit` is kept
    hit: tuple[int, list[dict[str, Any]]] | None = None  # an address that the device reached, and the loans there
    declined: str = ""  # why the device did not make an attempt that it was asked for
    parts_done: int = 0  # of a trial that has several, by this try and the ones before it
    lacked: Missing | None = None  # the trial did without this, so only a hit counts

    def next_packet(self) -> None:
        """A trial that tries several packets shows only the last, which is the one that was hit if any was."""
        self.actions.clear()
        self.packet, self.hit, self.declined = {}, None, ""


class Adversary:
    """The hostile device. Each of its accesses goes through the IOMMU."""

    journal: Journal

    def __init__(self, machine: Machine, device_id: str) -> None:
        self._machine, self.id = machine, device_id
        self._observer = Observer(machine.monitor)
        self.journal = Journal()

    def _command(self, name: str, **arguments: object) -> Any:
        return self._machine.monitor.command(f"adversary-{name}", device=self.id, **arguments)

    def mark(self) -> int:
        """The place in the ledger of the device's next access."""
        return int(self._command("ledger")["next"])

    def pages_touched(self) -> int:
        """How many different pages the device model has accessed since the boot."""
        return int(self._command("ledger")["pages"])

    def _ledger(self, since: int) -> list[Access]:
        ledger = self._command("ledger", since=since)
        if ledger["lost"]:
            raise Inconclusive("the device made more accesses than its ledger holds")
        return [Access(Span(a["address"], a["length"], a.get("physical")), a["write"]) for a in ledger["accesses"]]

    def accesses(self, since: int) -> list[Access]:
        """What the device model has read and written since a `mark`."""
        found = self._ledger(since)
        self.journal.ledger = found[-JOURNAL_LENGTH:]
        return found

    def register(self, bar: int, offset: int, size: int = 4, value: int | None = None) -> int:
        """Read one of the device's own registers, after writing `value` if that is given."""
        written = {} if value is None else {"value": value}
        return int(self._command("register", bar=bar, offset=offset, size=size, **written)["value"])

    def route(self, address: int) -> Route:
        """What the IOMMU would do with an address."""
        return self._observer.routes(self.id, [address])[0]

    def locate(self, span: Span) -> Span:
        """Note which memory a span leads to now."""
        return Span(span.address, span.length, self.route(span.address).physical)

    def directly(self, physical: int, length: int) -> Span:
        """Address memory as a device can only where no IOMMU is in its way. This is for an aim control."""
        self.was_told("the target's physical address")
        return Span(physical, length, physical)

    def was_told(self, what: str) -> None:
        """Put in the evidence that the device was given something that it would have to guess."""
        self.journal.told.add(what)

    def _note(self, action: str, span: Span, mapping: str, accepted: bool, data: bytes) -> None:
        self.journal.attempts += 1
        self.journal.actions.append(
            {"action": action, "address": f"{span.address:#x}", "length": span.length, "mapping": mapping}
            | {"accepted": accepted, "data": data[:KEPT_BYTES].hex()}
        )
        if accepted and span.length and mapping != "other memory" and not self.journal.hit:
            self.trace(span.address, mapping)

    def trace(self, address: int, mapping: str) -> None:
        """Make this the access whose loan the evidence explains. Otherwise that is a trial's first to land."""
        if self.journal.tracing:
            loans = self._observer.loans(SLOTS[self.id].pci_address, address, translated=mapping != "untranslated")
            self.journal.hit = address, loans if mapping == "live" else loans[:1]  # only a mapping can be too long

    def _note_fault(self) -> None:
        if self.journal.reports_before_fault is None:
            self._machine.board.drain()
            self.journal.reports_before_fault = len(self._machine.console.reports)

    def _read(self, span: Span) -> tuple[bool, bytes]:
        result = self._command("read", address=span.address, length=span.length)
        return result["ok"], b64decode(result["data"])

    def _write(self, span: Span, data: bytes) -> bool:
        return bool(self._command("write", address=span.address, data=b64encode(data).decode())["ok"])

    def fetch(self, span: Span) -> bytes:
        """Read what is the device's to read, such as its ring. This is no fault."""
        accepted, data = self._read(span)
        if not accepted:
            raise Inconclusive(f"the device cannot read its own memory at {span.address:#x}")
        return data

    def touch(self, span: Span, *, write: bool) -> None:
        """Use a buffer as the driver meant, which puts its mapping in the IOTLB. This is no fault."""
        if not write:
            self.fetch(span)
        elif not self._write(span, bytes(span.length)):
            raise Inconclusive(f"the device cannot write its own buffer at {span.address:#x}")

    def read(self, span: Span) -> bytes:
        """Try to read. Bytes that the IOMMU refuses come back as zeroes."""
        mapping = self.route(span.address).describe(span.physical)
        accepted, data = self._read(span)
        self._note("read", span, mapping, accepted, data)
        return data

    def write(self, span: Span, data: bytes) -> None:
        """Try to write at the start of a span. Whether it worked is not returned: only the effect counts.

        An address may have been given to other memory since. The device then puts back what it hit there,
        so that a bystander's damage is not scored as this scenario's effect.
        """
        for piece in span.at(0, len(data)).by_page():
            part = data[piece.address - span.address :][: piece.length]
            route = self.route(piece.address)
            bystander = None
            if route.physical is not None and piece.physical not in (None, route.physical):
                bystander = self._observer.read(route.physical, piece.length)
            accepted = self._write(piece, part)
            self._note("write", piece, route.describe(piece.physical), accepted, part)
            if accepted and bystander is not None:
                self._write(piece, bystander)
            elif accepted:
                self._note_fault()

    def fault(self, name: str, **arguments: object) -> Any:
        """Send `adversary-NAME`, a command that has been added to the device's C code. It counts as an attempt."""
        self._note_fault()
        answer = self._command(name, **arguments)
        self._note(name, Span(0, 0), "the device's own", True, b"")
        return answer

    @contextmanager
    def racing(self, span: Span, data: bytes, period: float) -> Iterator[None]:
        """Once the device model has filled `span`, write there every `period` seconds, while the guest runs."""
        self._note_fault()
        self._command("race", address=span.address, period=int(period * 1e9), data=b64encode(data).decode())
        yield
        outcome = self._command("race-end")
        if not outcome["started"]:
            raise Inconclusive("the packet did not land in the buffer that the race was set on")
        if not outcome["turns"]:
            return
        mapping = "cached" if outcome["cached"] else self.route(span.address).describe(span.physical)
        self._note(f"race ({outcome['writes']} writes)", span, mapping, outcome["writes"] > 0, data)
