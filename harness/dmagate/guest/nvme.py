"""An NVMe disk in the guest."""

import struct
from contextlib import AbstractContextManager
from functools import cached_property

from dmagate.architectures.pages import page_size
from dmagate.devices.nvme import Nvme
from dmagate.devices.span import PIECE, Span
from dmagate.errors import Inconclusive
from dmagate.guest.disk import Disk, request_size
from dmagate.guest.driver import FILE_OFFSET
from dmagate.guest.effect import Effect
from dmagate.machine.agent import Call, Sys, repeated

NVME_IOCTL_IO_CMD, NVME_WRITE, NVME_READ, NVME_UNKNOWN = 0xC0484E43, 1, 2, 0x7E
REFUSED = ((NVME_READ, 1 / 8), (NVME_WRITE, 1), (NVME_READ, 5), (NVME_UNKNOWN, 3))  # with their lengths in pages
REFUSED_ROUNDS = 8
CONTROLLER_PAGE, BOUNCE_SLOT = 4096, 2048
THRESHOLD_FILE = "/sys/module/nvme/parameters/sgl_threshold"
SGL_THRESHOLD = 32 << 10  # the driver's default: it uses a PRP list for shorter segments


class NvmeDisk(Disk):
    """The disk of the device `nvme`. Its second namespace is hollow."""

    device: Nvme

    def start(self) -> None:
        # The driver finds its namespaces in the background, and names them in the order in which it does.
        disks = self.session.agent.shell(f"""
            cd /sys/block
            for disk in 'nvme*n1' 'nvme*n2'; do
                until [ -e /dev/$disk ] && [ -e $disk/nsid ] && [ -e $disk/queue/max_sectors_kb ]; do :; done
                cd $disk
                echo {request_size() >> 10} >queue/max_sectors_kb
                read nsid <nsid
                echo $nsid /dev/$disk
                cd /sys/block
            done""")
        real, hollow = (line.split()[1].removeprefix("/dev/") for line in sorted(disks.splitlines()))
        self._open(real, hollow)
        self._limit = request_size()
        if request_size() >= SGL_THRESHOLD:
            # With large pages, an IOMMU would join each request into one long segment, which takes no pool block.
            self.session.agent.write_file(THRESHOLD_FILE, str(2 * request_size()))

    def write_together(self, requests: int) -> None:
        """With PRP lists. If the pages happened to lie in a row, the driver would use an SGL that takes no block."""
        usual = self.session.agent.read_file(THRESHOLD_FILE)
        self.session.agent.write_file(THRESHOLD_FILE, "0")
        super().write_together(requests)
        self.session.agent.write_file(THRESHOLD_FILE, str(usual))

    @cached_property
    def _keeps_offsets(self) -> bool:
        mark, offset = self.device.mark(), CONTROLLER_PAGE - self.piece_unit
        self.session.agent.run(*self.sending(self.session.inbox + offset, self.piece_unit))
        sent = self.transferred(mark, self.piece_unit, write=False)
        return not sent or sent.address % CONTROLLER_PAGE == offset

    def offset_limit(self) -> int:
        """Linux 6.1's bounce buffers keep only the place in a slot. A request that starts further in then fails."""
        return page_size() if self._keeps_offsets else BOUNCE_SLOT

    def _reading_hollow(self) -> AbstractContextManager[Span]:
        calls = [Call(Sys.PREAD, self._hollow, self.session.inbox, page_size(), FILE_OFFSET)]
        return self.transferring(calls, PIECE, write=True)

    def fail_requests(self, memory: Span) -> int:
        calls = []
        for opcode, pages in REFUSED:
            length = int(pages * page_size())
            offset = self.usable(self.session.random.randrange(0, memory.length - length, 512))
            beyond_the_end = 1 << 30
            fields = opcode, 1, memory.address + offset, length, beyond_the_end, 0, length // 512 - 1
            command = struct.pack("<B3xI16xQ4x4I20x", *fields)
            calls.append(Call(Sys.IOCTL, self._cached, NVME_IOCTL_IO_CMD, command, may_fail=True))
        statuses = self.session.agent.run(*calls)
        if not any(reply.value > 0 for reply in statuses):
            raise Inconclusive("the device refused none of the requests that it should have")
        self.session.agent.run(*repeated(calls, REFUSED_ROUNDS - 1), limit=self.session.machine.spec.limits.boot)
        return len(calls) * REFUSED_ROUNDS

    def await_restart(self) -> None:
        script = f"until read state <$(echo {self.sysfs}/nvme/*/state); [ $state = live ]; do sleep 0.01; done"
        self.session.agent.shell(script, self.session.machine.spec.limits.boot)

    def reset_controller(self) -> None:
        script = f"for file in {self.sysfs}/nvme/*/reset_controller; do echo 1 >$file; done"
        self.session.agent.shell(script, self.session.machine.spec.limits.boot)

    def obeys_forged_id(self) -> Effect:
        """An aim control: disown a write's completion, and post a forged one after it, which fails the write."""
        agent, mark = self.session.agent, self.device.mark()
        calls = [Call(Sys.PWRITE, self._direct, self.session.inbox, PIECE, 0, may_fail=True)]
        with self.transferring(lambda: agent.submit(calls), PIECE, write=False):
            real = self.device.completions(mark)[-1]
            self.device.complete_after(real, self.device.last_id(real))
            self.device.disown(real)
        return Effect(agent.collect(calls)[0].value < 0, "the driver obeys a forged completion that is legal")
