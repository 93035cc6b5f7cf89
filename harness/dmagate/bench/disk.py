"""fio's direct, sequential reads from NVMe (section 6.5 of the DAMN paper)."""

import mmap
import os
import signal
import time
from itertools import pairwise

from dmagate.architectures.pages import page_size
from dmagate.bench.meter import Meter
from dmagate.bench.pair import QUIETLY
from dmagate.bench.relay import await_quiet
from dmagate.devices.nvme import COMMAND_SIZE
from dmagate.errors import Inconclusive
from dmagate.machine.agent import Call, Sys
from dmagate.scenarios.guest import Guest

BLOCK_SIZES = (512, 4096, 32768)
REQUESTS = 400  # in a sample
TRIES = 20


class _Reads:
    """fio rests on a signal while the agent is asked, and the whole guest between samples."""

    def __init__(self, guest: Guest, size: int) -> None:
        self._guest, self._size, self._mark, self._resting = guest, size, guest.device.mark(), True
        job = f"--filename=/dev/{guest.disk.hollow_name} --rw=read --bs={size} --direct=1 --ioengine=libaio"
        forever = "--time_based --runtime=1h --thread --eta=never --gtod_reduce=1 --iomem=mmapshared:/buffer"
        self.pid = int(guest.agent.shell(f"fio --name=read {job} {forever} {QUIETLY}\necho $!"))
        self._await(REQUESTS // 10)
        self._rest()

    def _requests(self) -> int:
        """Since this was last asked."""
        accesses = self._guest.device.accesses(self._mark)
        self._mark += len(accesses)
        return sum(not access.write and access.span.length == COMMAND_SIZE for access in accesses)

    def _await(self, wanted: int) -> int:
        requests, deadline = 0, time.monotonic() + self._guest.machine.spec.limits.boot
        while (requests := requests + self._requests()) < wanted:
            self._guest.machine.board.drain(0.02)
            if time.monotonic() > deadline:
                raise Inconclusive("fio reads nothing")
        return requests

    def _rest(self) -> int:
        self._guest.agent.call(Sys.KILL, self.pid, signal.SIGSTOP)
        await_quiet(self._guest.machine)
        return self._requests()

    def sample(self) -> tuple[int, int]:
        machine = self._guest.machine
        if self._resting:
            self._guest.agent.call(Sys.KILL, self.pid, signal.SIGCONT)
        else:
            machine.debugger.resume()
        self._resting = False
        machine.monitor.command("clock-step", nanoseconds=0)
        requests = self._await(REQUESTS)
        machine.debugger.interrupt()
        requests += self._requests()
        return requests * self._size, requests

    def finish(self) -> int:
        self._guest.machine.debugger.resume()
        return self._rest() * self._size


def _scatter_buffer(guest: Guest) -> bool:
    """Make /buffer anew, and tell whether its pages all lie apart. If not, chance decides a read's segments."""
    agent, page = guest.agent, page_size()
    size = (max(BLOCK_SIZES) // page + 2) * page  # fio aligns its buffer in the file
    agent.shell(f"""
        [ ! -e /buffer ] || mv /buffer /buffer.$$
        for page in $(seq {size // page}); do for to in buffer 1 2; do head -c {page} /dev/zero >>/$to; done; done""")
    fd = agent.call(Sys.OPEN, "/buffer", os.O_RDONLY)
    start = agent.call(Sys.MMAP, 0, size, mmap.PROT_READ, mmap.MAP_SHARED | mmap.MAP_POPULATE, fd, 0)
    with guest.stopped() as stop:
        pages = [stop.physical(address) for address in range(start, start + size, page)]
    agent.run(Call(Sys.MUNMAP, start, size), Call(Sys.CLOSE, fd))
    return all(second != first + page for first, second in pairwise(pages))


def fio(meter: Meter) -> None:
    guest = meter.guest
    meter.require("fio", "AIO", "SYSVIPC")
    if not any(_scatter_buffer(guest) for _ in range(TRIES)):
        raise Inconclusive("the guest keeps giving fio's buffer pages that adjoin")
    guest.agent.shell(f"cd /sys/block/{guest.disk.hollow_name}/queue; cat max_hw_sectors_kb >max_sectors_kb")
    for size in BLOCK_SIZES:
        reads = _Reads(guest, size)
        meter.measure(f"nvme.{size}", reads.sample, unit="request", finish=reads.finish)
        meter.note_dma_memory(f"nvme.{size}")
        guest.agent.call(Sys.KILL, reads.pid, signal.SIGKILL)
