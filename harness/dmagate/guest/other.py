"""A device that is neither a NIC nor a disk. A command of its table's makes it work."""

import socket
import struct
from collections.abc import Sequence
from typing import NoReturn

from dmagate.devices.span import Span
from dmagate.errors import Inconclusive, NotApplicable
from dmagate.guest.driver import Driver
from dmagate.machine.agent import Call, Out, Sys
from dmagate.machine.clock import sleeps_skipped

MAX_OUTPUT = 1024
VSOCK_HOST = struct.pack("<H2x2I4x", socket.AF_VSOCK, 1024, socket.VMADDR_CID_HOST)


class Other(Driver):
    """A device that is neither a NIC nor a disk."""

    piece_unit = longest_move = 512

    def working(self, free_fd: int) -> list[Call]:
        """Calls that make it do DMA. No program of the guest's speaks vsock, so there the agent does."""
        if self.table.workload:
            script = f"exec 2>&1 </dev/null\nexport PCI={self.slot.pci_address}\n{self.table.workload}"
            return [Call(Sys.SHELL, script, Out(MAX_OUTPUT, trimmed=True), MAX_OUTPUT, Out(4))]
        inbox, calls = self.session.inbox, list[Call]()
        for kind in (socket.SOCK_STREAM, socket.SOCK_SEQPACKET):
            calls += [
                Call(Sys.SOCKET, socket.AF_VSOCK, kind, 0),
                Call(Sys.CONNECT, free_fd, VSOCK_HOST, len(VSOCK_HOST)),
            ]
            for length in (100, 6000):
                calls.append(Call(Sys.SENDTO, free_fd, inbox, length, socket.MSG_NOSIGNAL, 0, 0))
                calls.append(Call(Sys.RECVFROM, free_fd, inbox, length, socket.MSG_WAITALL, 0, 0))
            calls.append(Call(Sys.CLOSE, free_fd))
        return calls

    def work(self) -> int:
        """Run its workload. Returns how many accesses the device made."""
        agent, mark = self.session.agent, self.device.mark()
        agent.call(Sys.CLOSE, free_fd := agent.call(Sys.OPEN, "/", 0))
        with sleeps_skipped(self.session.machine):
            replies = agent.run(*self.working(free_fd), limit=self.session.machine.spec.limits.boot)
        if self.table.workload and any(replies[0].buffers[1]):
            said = replies[0].buffers[0].decode(errors="replace").strip()[-300:]
            raise Inconclusive(f"the workload of {self.table.name} failed: {said or self.table.workload[:300]}")
        return self.device.mark() - mark

    def check(self) -> None:
        """The control: the workload makes the device do DMA."""
        if not self.work():
            raise Inconclusive(f"the workload of {self.table.name} led to no DMA that passes the IOMMU")

    def start(self) -> None:
        pass

    def stop(self) -> None:
        pass

    def _lends_nothing(self) -> NoReturn:
        raise NotApplicable(f"{self.table.name} is neither a NIC nor a disk, so no chosen memory can be lent to it")

    def sending(self, address: int, length: int) -> list[Call]:
        self._lends_nothing()

    def moving(self, pieces: Sequence[Span], *, write: bool) -> list[Call]:
        self._lends_nothing()

    def open_file(self) -> int:
        self._lends_nothing()

    def sending_file(self, fd: int, length: int) -> list[Call]:
        self._lends_nothing()

    def held(self) -> list[Span]:
        self._lends_nothing()
