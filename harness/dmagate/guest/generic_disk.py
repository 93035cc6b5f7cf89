"""The disk behind a controller whose rings are not known."""

import os
import struct
import time
from collections.abc import Iterator
from contextlib import contextmanager

from dmagate.architectures.pages import page_size
from dmagate.devices.generic_disk import GenericDisk
from dmagate.devices.span import PIECE, Span
from dmagate.devices.ways import Reach, pages_of
from dmagate.errors import Inconclusive, Mistimed
from dmagate.guest.cpus import sleeping
from dmagate.guest.disk import Disk, request_size
from dmagate.guest.driver import FILE_OFFSET
from dmagate.guest.session import INBOX_SIZE
from dmagate.machine.agent import Call, Sys
from dmagate.machine.generic import DISK_SIZE, STAGING_TIME

SG_SCSI_RESET, SG_SCSI_RESET_DEVICE = 0x2284, 1
HELD = 64  # pages, at most
FIND = f"""
    cd /sys/block
    for disk in *; do
        [ -e $disk/device ] && [ -e $disk/queue/max_sectors_kb ] && read size <$disk/size || continue
        [ $size != {DISK_SIZE // 512} ] || ! true </dev/$disk || echo $disk
    done 2>/dev/null"""


class GenericDrive(Disk):
    device: GenericDisk

    def _find(self) -> str:
        """The machine has one disk of this size. Drivers find it in the background."""
        agent, deadline = self.session.agent, time.monotonic() + self.session.machine.spec.limits.step
        while not (found := agent.try_shell(FIND)[1].split()):
            if time.monotonic() > deadline:
                raise Inconclusive(
                    f"no disk appeared behind {self.table.name}. Its model may bypass the IOMMU, "
                    f"or the kernel may lack one of {', '.join(self.table.modules)}"
                )
            agent.run(sleeping(0.05))
        return found[0]

    def start(self) -> None:
        self._open(self._find())
        self._limit = 0
        self.limit_requests(request_size())
        for write, io in ((False, self.sending), (True, self.receiving)):
            mark = self.device.mark()
            self.session.agent.run(*io(self.session.inbox, PIECE))
            if not self.transferred(mark, PIECE, write=write):
                raise Inconclusive(f"{self.table.name} moves no page by one DMA that passes the IOMMU")

    @contextmanager
    def _reading_hollow(self) -> Iterator[Span]:
        agent, mark, before = self.session.agent, self.device.mark(), list[bytes]()
        calls = [Call(Sys.PREAD, self._hollow, self.session.inbox, page_size(), FILE_OFFSET)]

        def start() -> None:
            """A staging model maps the page at once, and overwrites it when the slow medium has answered."""
            deadline = time.monotonic() + STAGING_TIME
            agent.submit(calls)
            while self.table.staged and not before and time.monotonic() < deadline:
                time.sleep(0.005)
                if span := self.transferred(mark, PIECE, write=True):
                    content = self.session.observer.read(span.physical or 0, PIECE)
                    before.extend([content] if time.monotonic() < deadline else [])

        with self.device.medium("hollow"):
            with self.transferring(start, PIECE, write=True) as span:
                if before:
                    self.device.was_told("what its buffer held, to undo the honest model's write")
                    self.device.write(span, before[0])
                if before or not self.table.staged:
                    yield span
            agent.collect(calls)
        if self.table.staged and not before:
            raise Mistimed("the model had filled the page before its contents were noted")

    def held(self) -> list[Span]:
        """The ledger may show no ring, so add all that is in reach, and cached pages, which an unbind also frees."""
        mark = self.device.mark()
        self.session.agent.call(Sys.FADVISE, self._hollow, 0, 0, os.POSIX_FADV_DONTNEED)
        self.session.agent.call(Sys.PREAD, self._hollow, self.session.inbox, INBOX_SIZE, FILE_OFFSET)
        used = [page for access in self.device.accesses(mark) for page in access.span.whole_pages().by_page()]
        mapped = pages_of(way for way in Reach(self.session.machine, self.device).now().ways if way.live)
        spread = [Span(way.address, page_size(), way.physical) for way in sorted(mapped)[:: len(mapped) // HELD + 1]]
        return list(dict.fromkeys([*used, *spread]))

    def fail_requests(self, memory: Span) -> int:
        calls = [
            Call(call, self._direct, memory.address, length, 0, may_fail=True)
            for call, length in ((Sys.PREAD, 5 * page_size()), (Sys.PWRITE, page_size()))
        ]
        with self.device.medium("failing"):
            replies = self.session.agent.run(*calls, limit=self.session.machine.spec.limits.boot)
        if any(reply.value >= 0 for reply in replies):
            raise Inconclusive("a request that the device failed was reported as done")
        return len(calls)

    def reset_controller(self) -> None:
        """Only SCSI has a call for this, and not each of its drivers. The rest are reset when they are unbound."""
        reset = Call(Sys.IOCTL, self._cached, SG_SCSI_RESET, struct.pack("<i", SG_SCSI_RESET_DEVICE), may_fail=True)
        self.session.agent.run(reset, limit=self.session.machine.spec.limits.boot)
