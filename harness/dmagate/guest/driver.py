"""The guest's side of a device: makes its driver do real I/O."""

import os
import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import ClassVar

from dmagate.architectures.pages import page_size
from dmagate.devices.adversary import Adversary
from dmagate.devices.span import Span
from dmagate.devices.ways import Reach
from dmagate.guest.loading import bound_driver
from dmagate.guest.session import Session
from dmagate.machine.agent import Call, Sys
from dmagate.machine.clock import sleeps_skipped
from dmagate.machine.spec import Slot
from dmagate.machine.tables import Device

FILE_OFFSET = 1 << 20  # where files hold their canary; on a disk, clear of the direct I/O


class Driver(ABC):
    """Makes the driver of a device do real I/O."""

    session: Session
    slot: Slot
    table: Device
    device: Adversary
    piece_unit: ClassVar[int]  # what `moving` takes lengths and addresses in multiples of
    longest_move: ClassVar[int]

    def __init__(self, session: Session, slot: Slot, table: Device, device: Adversary) -> None:
        self.session, self.slot, self.table, self.device = session, slot, table, device
        self.before_unbind: list[Callable[[], None]] = []
        self.sysfs = slot.sysfs
        self.left_mapped = False  # whether anything was ever in reach while no driver was bound
        self.folder = bound_driver(session, slot, table)

    @abstractmethod
    def start(self) -> None:
        """Bring a freshly bound device into use."""

    @abstractmethod
    def stop(self) -> None:
        """Let go of the device, before it is unbound."""

    @abstractmethod
    def sending(self, address: int, length: int) -> list[Call]:
        """Calls that give the agent's memory to the device to read, and wait until it is done with it."""

    @abstractmethod
    def moving(self, pieces: Sequence[Span], *, write: bool) -> list[Call]:
        """As `sending`, for one packet or request that is scattered over the agent's memory."""

    def offset_limit(self) -> int:
        """A piece for `moving` has to start less than this far into its page. Ask while the guest runs."""
        return page_size()

    def usable(self, offset: int) -> int:
        """This offset, or an earlier one in the same page that is within `offset_limit`."""
        return offset - offset % page_size() + offset % self.offset_limit()

    def preparing(self, memory: Span) -> list[Call]:
        """Calls after which the device, when it writes for `moving`, writes what `memory` holds now."""
        return []

    def _vector(self, pieces: Sequence[Span]) -> bytes:
        return b"".join(struct.pack("<2Q", piece.address, piece.length) for piece in pieces)

    @abstractmethod
    def open_file(self) -> int:
        """A file whose page cache `sending_file` can give to the device."""

    @abstractmethod
    def sending_file(self, fd: int, length: int) -> list[Call]:
        """As `sending`, for the file of `open_file`."""

    @abstractmethod
    def held(self) -> list[Span]:
        """Memory that the driver keeps mapped for as long as it is bound."""

    def _mark_before_interrupt(self) -> int:
        """Finding the stop points can take seconds, in which a device that polls its ring would fill its ledger."""
        self.session.stops.entries(self.table.interrupts)
        return self.device.mark()

    def transferred(self, mark: int, length: int, *, write: bool) -> Span | None:
        """The last `length` bytes of data that the device has moved since `mark`."""
        spans = [a.span for a in self.device.accesses(mark) if a.write == write and a.span.length >= length]
        return spans[-1].at(spans[-1].length - length, length) if spans else None

    @contextmanager
    def transferring(
        self, calls: Sequence[Call] | Callable[[], object], length: int, *, write: bool, in_all: int = 0
    ) -> Iterator[Span]:
        """Stop when the device has moved the calls' data, and the driver has not yet unmapped it.

        That is one piece of `length` bytes, and `in_all` bytes with the other pieces.
        """
        mark, found = self._mark_before_interrupt(), list[Span]()

        def moved(_: object) -> bool:
            if in_all and sum(a.span.length for a in self.device.accesses(mark) if a.write == write) < in_all:
                return False
            found.extend(filter(None, [self.transferred(mark, length, write=write)]))
            return bool(found)

        with self.session.stops.at(self.table.interrupts, by=calls, when=moved):
            yield found[0]

    def _let_go(self) -> None:
        for release in (*self.before_unbind, self.stop):
            release()

    def unbinding(self) -> list[Call]:
        """Calls that unbind the driver."""
        self._let_go()
        fd = self.session.agent.call(Sys.OPEN, f"{self.folder}/unbind", os.O_WRONLY)
        return [Call(Sys.WRITE, fd, self.slot.pci_address, len(self.slot.pci_address)), Call(Sys.CLOSE, fd)]

    def unbind(self) -> None:
        self.session.agent.run(*self.unbinding())

    def attach(self) -> None:
        """As `bind`, where the device's reach says nothing about the driver."""
        self.session.agent.write_file(f"{self.folder}/bind", self.slot.pci_address)
        self.start()

    def bind(self) -> None:
        self.left_mapped |= bool(Reach(self.session.machine, self.device).mapped_pages())
        with sleeps_skipped(self.session.machine):
            self.attach()

    @contextmanager
    def removed(self) -> Iterator[None]:
        """Have the kernel remove the device, and at the end find it again."""
        self._let_go()
        shell, limit = self.session.agent.shell, self.session.machine.spec.limits.boot
        with sleeps_skipped(self.session.machine):
            shell(f"echo 1 >{self.sysfs}/remove", limit)
        yield
        with sleeps_skipped(self.session.machine):
            shell("echo 1 >/sys/bus/pci/rescan", limit)
            self.start()

    def reset(self) -> None:
        """Unbind the driver, and bind it again."""
        with sleeps_skipped(self.session.machine):
            self.unbind()
        self.bind()
