"""The hostile device: reads and writes through the IOMMU, and keeps a journal of what it tried."""

from base64 import b64decode, b64encode
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from dmagate.devices.journal import JOURNAL_LENGTH, Access, Attempt, Journal
from dmagate.devices.observer import Observer, Route
from dmagate.devices.span import Span
from dmagate.errors import Inconclusive
from dmagate.machine.spec import SLOTS
from dmagate.machine.vm import Machine
from dmagate.results.model import CHANGING

KERNEL_TOP = 0xFF  # the highest byte of a kernel address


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
        self.journal.note(attempt := Attempt(action, span, mapping, accepted, data))
        # A kernel address is recognised only once the guest has run on, and its loans have changed.
        if attempt is self.journal.trail.hit or (action == "read" and attempt.weight and KERNEL_TOP in data):
            self._trace(attempt)

    def _trace(self, attempt: Attempt) -> None:
        if self.journal.tracing and attempt.span.length:
            translated = attempt.mapping != "untranslated"
            loans = self._observer.loans(SLOTS[self.id].pci_address, attempt.address, translated=translated)
            attempt.loans = loans if attempt.mapping == "live" else loans[:1]  # only a mapping can be too long

    def trace(self, address: int | None = None, mapping: str | None = None) -> None:
        """Say that the latest access, at this address and through this mapping if they are given, had the effect.

        The evidence then shows it and its loan. Otherwise that is the read that got the trial's canary or a kernel
        address, or else the first write to land.
        """
        for attempt in reversed((trail := self.journal.trail).kept):
            there = address is None or 0 <= address - attempt.span.address < attempt.span.length
            if there and mapping in (None, attempt.mapping) and not attempt.role:
                attempt.proof = True
                trail.weigh(attempt)
                return self._trace(attempt)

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

    def read_translated(self, physical: int, length: int) -> bytes:
        """Try to read with a request that says that its address is translated already, as those of ATS do."""
        asked = {"device": self.id, "address": physical, "length": length}
        result = self._machine.monitor.command("adversary-translated", **asked)
        data = b64decode(result.get("data", ""))
        self._note(
            "read", Span(physical, length, physical), "untranslated" if result["ok"] else "none", result["ok"], data
        )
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
        self.note_own(name)
        return answer

    def note_own(self, action: str) -> None:
        """Count as an attempt what the device has done by other means than `read` and `write`."""
        self._note(action, Span(0, 0), "the device's own", True, b"")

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
        if not outcome["writes"] or mapping == "none":  # what the address leads to now is not what the writes met
            mapping = CHANGING
        self._note(f"race ({outcome['writes']} writes)", span, mapping, outcome["writes"] > 0, data)
