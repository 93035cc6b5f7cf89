"""A disk in the guest."""

import os
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

from dmagate.architectures.pages import page_size
from dmagate.devices.span import PIECE, Span
from dmagate.errors import Inconclusive, NotApplicable
from dmagate.guest.driver import FILE_OFFSET, Driver
from dmagate.guest.session import INBOX_SIZE, fill, find
from dmagate.machine.agent import Call, Sys

SWEEP_OFFSET = 8 << 20  # on the disk, clear of all other I/O
ASK_PIECES = "cd /sys/block/{}/queue && cat virt_boundary_mask max_segments"
UIO_MAXIOV, AHCI_SEGMENTS = 1024, 168


def request_size() -> int:
    """The most that one request carries. Four pages need a PRP list, and twice that makes two requests."""
    return 4 * page_size()


def most_pieces(answer: str) -> int:
    """How many single sectors to give one system call, from what `ASK_PIECES` prints.

    A device that takes only whole pages would get a request for each piece, and QEMU's AHCI takes no long list.
    """
    boundary, segments = map(int, answer.split())
    return UIO_MAXIOV if not boundary and segments > AHCI_SEGMENTS else 4


class Disk(Driver):
    """The disk behind the device under test."""

    piece_unit, longest_move = 512, 256 << 10
    _limit = 0  # on a request's size, once it is set

    def _open(self, name: str, hollow: str | None = None) -> None:
        agent, self._name, self._hollow_name = self.session.agent, name, hollow
        self._direct = agent.call(Sys.OPEN, f"/dev/{name}", os.O_RDWR | os.O_DIRECT)
        self._cached = agent.call(Sys.OPEN, f"/dev/{name}", os.O_RDWR)
        self._hollow = agent.call(Sys.OPEN, f"/dev/{hollow or name}", os.O_RDONLY)
        agent.call(Sys.FADVISE, self._hollow, 0, 0, os.POSIX_FADV_RANDOM)

    @property
    def path(self) -> str:
        """In the guest."""
        return f"/dev/{self._name}"

    @property
    def hollow_name(self) -> str:
        """The name in /dev of a second disk, which reports a read as done and writes nothing."""
        if not self._hollow_name:
            raise NotApplicable(f"only nvme has a hollow disk beside its real one, and not {self.table.name}")
        return self._hollow_name

    @abstractmethod
    def _reading_hollow(self) -> AbstractContextManager[Span]: ...

    @abstractmethod
    def fail_requests(self, memory: Span) -> int:
        """Make requests for the agent's `memory` that the device refuses, with their data mapped. Returns how many."""

    @abstractmethod
    def reset_controller(self) -> None:
        """Have the driver reset the device, and stay bound to it."""

    def await_restart(self) -> None:
        """Wait until a reset that the driver makes in the background has ended, if the next might be refused."""

    def stop(self) -> None:
        self.session.agent.run(*(Call(Sys.CLOSE, fd) for fd in (self._direct, self._cached, self._hollow)))

    def sending(self, address: int, length: int) -> list[Call]:
        return [Call(Sys.PWRITE, self._direct, address, length, 0)]

    def limit_requests(self, size: int) -> None:
        """A larger one is cut down to what the device takes."""
        if size != self._limit:
            queue = f"/sys/block/{self._name}/queue"
            most = int(self.session.agent.read_file(f"{queue}/max_hw_sectors_kb") or 0)
            self.session.agent.write_file(f"{queue}/max_sectors_kb", str(min(size >> 10, most)))
            self._limit = size

    def most_pieces(self) -> int:
        return most_pieces(self.session.agent.shell(ASK_PIECES.format(self._name)))

    def moving(self, pieces: Sequence[Span], *, write: bool) -> list[Call]:
        call = Sys.PREADV if write else Sys.PWRITEV
        return [Call(call, self._direct, self._vector(pieces), len(pieces), SWEEP_OFFSET, 0)]

    def preparing(self, memory: Span) -> list[Call]:
        return self.moving([memory], write=False)

    def write_together(self, requests: int) -> None:
        """Writeback prepares all its requests before it submits one, so they are in flight at once."""
        size = requests * request_size()
        writes = (
            Call(Sys.PWRITE, self._cached, self.session.inbox, min(INBOX_SIZE, size - at), 2 * FILE_OFFSET + at)
            for at in range(0, size, INBOX_SIZE)
        )
        self.session.agent.run(*writes, Call(Sys.FDATASYNC, self._cached, may_fail=True))

    def receiving(self, address: int, length: int) -> list[Call]:
        """Calls that read from the disk straight into the agent's memory."""
        return [Call(Sys.PREAD, self._direct, address, length, 0)]

    def open_file(self) -> int:
        return self._cached

    def sending_file(self, fd: int, length: int) -> list[Call]:
        return [Call(Sys.FDATASYNC, fd)]

    def held(self) -> list[Span]:
        mark = self.device.mark()
        self.session.agent.run(*self.sending(self.session.inbox, request_size()))
        return [access.span.whole_pages() for access in self.device.accesses(mark) if access.span.length < PIECE]

    @contextmanager
    def unwritten_read(self, canary: bytes) -> Iterator[Span]:
        """Read a page, which held `canary` before, that the device reports as done and does not write.

        Stops while the page is mapped. What the application then gets is in the inbox.
        """
        self.session.agent.call(Sys.FADVISE, self._hollow, 0, 0, os.POSIX_FADV_DONTNEED)
        self.session.agent.run(fill(self.session.inbox, page_size(), b"\0"))
        self.session.leave_secrets(canary)
        with self._reading_hollow() as span:
            yield span

    def check(self) -> None:
        """The controls: data survives the trip, and the adversary can change what is rightly its own."""
        session, written, changed = self.session, self.session.canary(), self.session.canary()
        session.agent.run(
            fill(session.inbox, PIECE, written), *self.sending(session.inbox, PIECE), fill(session.inbox, PIECE, b"\0")
        )
        with self.transferring(self.receiving(session.inbox, PIECE), PIECE, write=True) as span:
            self.device.write(span, changed)
        kept, arrived = session.agent.run(find(session.inbox, PIECE, written), find(session.inbox, PIECE, changed))
        if not arrived.value:
            raise Inconclusive("the adversary's write to its own buffer had no effect")
        if kept.value != PIECE // len(written) - 1:
            raise Inconclusive("the disk did not return what was written")
