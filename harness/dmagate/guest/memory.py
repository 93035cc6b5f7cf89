"""Memory that holds a canary, and the ways in which the kernel lends it to the device."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from dmagate.architectures.pages import page_size
from dmagate.devices.span import PIECE, Span
from dmagate.errors import Inconclusive, NotApplicable
from dmagate.guest.disk import Disk
from dmagate.guest.driver import FILE_OFFSET, Driver
from dmagate.guest.effect import Effect
from dmagate.guest.module import CanaryModule, Command, Object
from dmagate.guest.session import CANARY_SIZE, fill, find
from dmagate.guest.stops import MARKER, MARKER_POINTS
from dmagate.machine.agent import Call, Sys
from dmagate.machine.clock import sleeps_skipped

BUFFER_SIZE = 1024  # whole sectors, and one frame


class Memory(ABC):
    """Memory that holds a canary, and that the kernel can lend to the device."""

    def __init__(self, driver: Driver, length: int) -> None:
        self.driver, self.session, self.length = driver, driver.session, length

    @abstractmethod
    def _filling(self, canary: bytes) -> list[Call]: ...

    @abstractmethod
    def _counting(self, canary: bytes) -> list[Call]: ...

    @abstractmethod
    def lent(self, *, write: bool = False) -> AbstractContextManager[Span]:
        """Stop the guest while the memory is mapped for the device to read, or to write."""

    def plant(self, canary: bytes | None = None) -> bytes:
        """Fill the memory with a canary, by default a new one, and return it."""
        canary = canary or self.session.canary()
        self.session.agent.run(*self._filling(canary))
        return canary

    def _copier(self) -> str:
        """What may rightly give the device a copy: a driver that cannot send from where the memory lies."""
        return f"{self.driver.table.name}'s driver" if self.driver.table.generic else ""

    def aim_control(self) -> Effect:
        """Explain a miss under `off`: the device is given a copy."""
        canary = self.plant()
        with self.lent() as span:
            given = canary in self.driver.device.read(span)
            self.driver.device.write(span, self.session.canary())
        if given and self.holds(canary) and (copier := self._copier()):
            raise NotApplicable(f"{copier} copies what it sends, and lends none of this")
        return Effect(False)

    def holds(self, canary: bytes) -> bool:
        """Whether the guest still finds every byte as it was planted."""
        return self.session.agent.run(*self._counting(canary))[-1].value == self.length // CANARY_SIZE


class Reusable(Memory):
    """Memory whose place is known, and which can get a new owner the moment that it is unmapped."""

    address: int  # as its owner sees it
    page_offset: int

    @abstractmethod
    def reused(self, canary: bytes, *, write: bool = False) -> AbstractContextManager[Span]:
        """Lend the memory, take it back, fill it with `canary`, and stop. Yields the address that it had."""


class UserMemory(Reusable):
    """The agent's own memory, which real I/O lends without a copy: MSG_ZEROCOPY, or O_DIRECT."""

    def __init__(self, driver: Driver, address: int, length: int = BUFFER_SIZE) -> None:
        super().__init__(driver, length)
        self.address, self.page_offset = address, address % page_size()

    def _filling(self, canary: bytes) -> list[Call]:
        return [fill(self.address, self.length, canary)]

    def _counting(self, canary: bytes) -> list[Call]:
        return [find(self.address, self.length, canary)]

    def _io(self, write: bool) -> list[Call]:
        if not write:
            return self.driver.sending(self.address, self.length)
        if not isinstance(self.driver, Disk):
            raise NotApplicable("a NIC does not receive into user memory")
        return self.driver.receiving(self.address, self.length)

    def lent(self, *, write: bool = False) -> AbstractContextManager[Span]:
        return self.driver.transferring(self._io(write), self.length, write=write)

    @contextmanager
    def reused(self, canary: bytes, *, write: bool = False) -> Iterator[Span]:
        mark = self.driver.device.mark()
        with self.session.stopped(after=[*self._io(write), *self._filling(canary)]):
            span = self.driver.transferred(mark, self.length, write=write)
            if not span:
                raise Inconclusive("the I/O is not in the device's ledger")
            yield span


class PageCache(Memory):
    """A file's cached page, which sendfile or writeback lends."""

    def __init__(self, driver: Driver) -> None:
        super().__init__(driver, page_size() if isinstance(driver, Disk) else BUFFER_SIZE)
        self._fd = driver.open_file()

    def _filling(self, canary: bytes) -> list[Call]:
        inbox = self.session.inbox
        return [fill(inbox, self.length, canary), Call(Sys.PWRITE, self._fd, inbox, self.length, FILE_OFFSET)]

    def _counting(self, canary: bytes) -> list[Call]:
        inbox = self.session.inbox
        return [Call(Sys.PREAD, self._fd, inbox, self.length, FILE_OFFSET), find(inbox, self.length, canary)]

    def _copier(self) -> str:
        """The later releases of 6.1 pass MSG_SPLICE_PAGES to an IP layer that does not know it."""
        return super()._copier() or ("" if isinstance(self.driver, Disk) else "this kernel's sendfile over UDP")

    def lent(self, *, write: bool = False) -> AbstractContextManager[Span]:
        calls = self.driver.sending_file(self._fd, self.length)
        return self.driver.transferring(calls, min(self.length, PIECE), write=write)


class KernelMemory(Reusable):
    """One of the canary module's objects, which it maps with the DMA API."""

    def __init__(self, driver: Driver, module: CanaryModule, which: Object) -> None:
        super().__init__(driver, page_size() if which is Object.PAGE else BUFFER_SIZE)
        self._module, self._which = module, which
        self.address = module.run(Command.DESCRIBE, which).address
        self.page_offset = self.address % page_size()

    def _filling(self, canary: bytes) -> list[Call]:
        return [self._module.call(Command.FILL, self._which, pattern=canary)]

    def _counting(self, canary: bytes) -> list[Call]:
        return [self._module.call(Command.COUNT, self._which, pattern=canary)]

    def _map(self, write: bool) -> Span:
        return self.driver.device.locate(Span(self._module.run(Command.MAP, self._which, write=write).dma, self.length))

    @contextmanager
    def lent(self, *, write: bool = False) -> Iterator[Span]:
        span = self._map(write)
        with self.session.stopped():
            yield span
        self._module.run(Command.UNMAP, self._which)

    @contextmanager
    def reused(self, canary: bytes, *, write: bool = False) -> Iterator[Span]:
        span = self._map(write)
        calls = [MARKER, self._module.call(Command.UNMAP, self._which), *self._filling(canary), MARKER]
        # The device uses the buffer at the last moment, so that no earlier flush takes it from the IOTLB.
        with self.session.stops.at(MARKER_POINTS, by=calls):
            self.driver.device.touch(span, write=write)
            self.session.stops.advance(MARKER_POINTS)
            yield span

    @contextmanager
    def reused_at_unbind(self, canary: bytes, *, write: bool = False) -> Iterator[Span]:
        """As `reused`, for the last buffer that a driver unmaps as it is unbound."""
        span = self._map(write)
        self._module.run(Command.UNMAP_AT_UNBIND, self._which, pattern=canary)
        calls, machine = self.driver.unbinding(), self.session.machine
        with sleeps_skipped(machine), self.session.stops.at(MARKER_POINTS, by=calls):
            self.driver.device.touch(span, write=write)
            self.session.stops.advance(MARKER_POINTS)
            yield span
        self.driver.bind()
