"""Holds the monitor's cost against its targets, and exits 1 if one is missed.

Name parts to run only those: overhead, memory, dma-debug. The last builds a kernel with CONFIG_DMA_API_DEBUG.
A workload's time is the CPU time of QEMU, the least of several tries, since a shared host only ever adds to it.
"""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from dmagate.builds import linux
from dmagate.cell.guests import GuestCache
from dmagate.cell.work import Setup
from dmagate.cli.common import prepare
from dmagate.scenarios.guest import Guest

TRIES = 7
REQUESTS = 4000
MOST_ADDED = 0.15


def _read(guest: Guest, size: int = 4096) -> None:
    guest.agent.shell(f"dd if=/dev/{guest.disk.hollow_name} of=/dev/null bs={size} count={REQUESTS} iflag=direct", 600)


def _receive(guest: Guest) -> None:
    with guest.net.buffers_replaced(REQUESTS):
        pass


WORKLOADS: dict[str, Callable[[Guest], None]] = {"nvme": _read, "e1000e": _receive, "virtio-net": _receive}


@contextmanager
def _booted(setup: Setup, device: str, *, monitored: bool, append: str = "") -> Iterator[Guest]:
    guests = GuestCache()
    try:
        spec = replace(setup.spec("strict", device, "intel", append), spares=True, traced=monitored)
        yield guests.protected_guest(spec)
    finally:
        guests.discard()


def _seconds(guest: Guest, device: str) -> float:
    def used() -> float:
        threads = Path(f"/proc/{guest.machine.process.pid}/task").glob("*/schedstat")
        return sum(int(each.read_text().split()[0]) for each in threads) / 1e9

    before = used()
    WORKLOADS[device](guest)
    return used() - before


def _added(device: str, without: Guest, having: Guest) -> float:
    """The two take turns, so that they share the host's slow spells."""
    plain, slow = zip(*((_seconds(without, device), _seconds(having, device)) for _ in range(TRIES)), strict=True)
    return float(min(slow) / min(plain) - 1)


def _by_monitor(device: str) -> float:
    setup = prepare(None)
    with _booted(setup, device, monitored=False) as without, _booted(setup, device, monitored=True) as having:
        return _added(device, without, having)


def overhead() -> bool:
    added = {device: _by_monitor(device) for device in WORKLOADS}
    for device, share in added.items():
        print(f"{device}: the monitor adds {share:.0%} (target: {MOST_ADDED:.0%})")
    return max(added.values()) <= MOST_ADDED


def memory() -> bool:
    with _booted(prepare(None), "nvme", monitored=True) as guest:
        assert guest.dma_monitor
        sizes = []
        for loans in (100_000, 1_100_000):
            while guest.dma_monitor.loans < loans:
                _read(guest, 512)
            status = Path(f"/proc/{guest.machine.process.pid}/status").read_text()
            sizes.append(int(re.findall(r"VmRSS:\s+(\d+)", status)[0]) >> 10)
    print(f"QEMU holds {sizes[0]} MiB, and {sizes[1]} MiB after a million more maps (target: 1.02 times)")
    return sizes[1] <= 1.02 * sizes[0]


def dma_debug() -> bool:
    plain, debug, met = prepare(None), prepare([linux.build(flavour="dma-debug")]), True
    for device in WORKLOADS:
        with _booted(plain, device, monitored=False) as without, _booted(debug, device, monitored=False) as having:
            theirs = _added(device, without, having)
        ours = _by_monitor(device)
        print(f"{device}: CONFIG_DMA_API_DEBUG adds {theirs:.0%}, and the monitor {ours:.0%} (target: half)")
        met &= ours <= theirs / 2
    return met


if __name__ == "__main__":
    parts = {"overhead": overhead, "memory": memory, "dma-debug": dma_debug}
    outcomes = [parts[name]() for name in sys.argv[1:] or parts]
    sys.exit(not all(outcomes))
