"""Steps that take a driver where steady I/O does not go. The monitor judges what it does there."""

import errno
import os
import shlex
import socket
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import IntEnum
from functools import partial

from dmagate.errors import Inconclusive
from dmagate.guest.disk import Disk
from dmagate.guest.driver import Driver
from dmagate.guest.session import fill
from dmagate.machine.agent import Call, Out, Sys
from dmagate.machine.clock import sleeps_skipped
from dmagate.traffic.link import Link

SIOCETHTOOL, BLKDISCARD, BLKZEROOUT = 0x8946, 0x1277, 0x127F
WORDS = 16  # enough for each of ethtool's structures
RINGS = (128, 512)  # descriptors
UNUSED, SIZE = 14 << 20, 256 << 10  # a part of the disk

# Every device is suspended and resumed, and the machine never sleeps. This needs CONFIG_PM_DEBUG.
# Linux's driver of virtio-iommu does not resume.
SUSPEND = """
    cd /sys/power 2>/dev/null && [ -e pm_test ] && grep -q freeze state || exit 0
    ls /sys/bus/virtio/drivers/virtio?iommu/virtio* >/dev/null 2>&1 && exit 0
    echo 0 >/sys/module/suspend/parameters/pm_test_delay
    echo devices >pm_test
    echo freeze >state"""
OFFLINE, EVERYTHING = 1, 0xFFFF_FFFF
INTX_MASK_BYTE, INTX_MASK, FIRST_CAPABILITY, MSIX, MSIX_MASK = 5, 0x04, 0x34, 0x11, 0x40  # of configuration space

Step = Callable[[], object]


class Ethtool(IntEnum):
    GRINGPARAM = 0x10
    SRINGPARAM = 0x11
    SRXCSUM = 0x15
    TEST = 0x1A
    STSO = 0x1F
    SFLAGS = 0x26
    SGRO = 0x2C
    RESET = 0x34
    GCHANNELS = 0x3C
    SCHANNELS = 0x3D


def _ethtool(link: Link, command: Ethtool, *values: int) -> list[int] | None:
    """Returns the structure's words after the command, or None if the driver does not take it."""
    session, form = link.session, f"<{WORDS}I"
    data = struct.pack(form, command, *values, *[0] * (WORDS - 1 - len(values)))
    fd = session.agent.call(Sys.SOCKET, socket.AF_INET, socket.SOCK_DGRAM, 0)
    request = struct.pack("<16sQ16x", link.slot.id.encode(), session.inbox)
    calls = fill(session.inbox, len(data), data), Call(Sys.IOCTL, fd, SIOCETHTOOL, request, may_fail=True)
    if session.agent.run(*calls, Call(Sys.CLOSE, fd), limit=session.machine.spec.limits.boot)[1].value < 0:
        return None
    return list(struct.unpack(form, session.read_own(session.inbox, len(data)))[1:])


def _resize(link: Link, descriptors: int) -> None:
    if ring := _ethtool(link, Ethtool.GRINGPARAM):
        most_rx, _, _, most_tx, _, mini, jumbo, _ = ring[:8]
        sizes = min(descriptors, most_rx), mini, jumbo, min(descriptors, most_tx)
        _ethtool(link, Ethtool.SRINGPARAM, *ring[:4], *sizes)


def _change_queues(link: Link) -> None:
    if (channels := _ethtool(link, Ethtool.GCHANNELS)) and channels[3] > 1:
        _ethtool(link, Ethtool.SCHANNELS, *channels[:7], 2 if channels[7] == 1 else 1)


def _drop_offloads(link: Link) -> None:
    for command in (Ethtool.SRXCSUM, Ethtool.STSO, Ethtool.SGRO, Ethtool.SFLAGS):
        _ethtool(link, command, 0)


def _run(driver: Driver, name: str, step: str) -> None:
    script = f"export DEVICE={name} PCI={driver.slot.pci_address}\nsh -c {shlex.quote(step)} 2>&1"
    status, output = driver.session.agent.try_shell(script, driver.session.machine.spec.limits.boot)
    if status:
        raise Inconclusive(f"the step `{step.strip().splitlines()[-1].strip()}` failed: {output.strip() or status}")


def _in_shell(driver: Driver, name: str) -> Iterator[Step]:
    return (partial(_run, driver, name, step) for step in (SUSPEND, *driver.table.steps))


def of_link(link: Link) -> Iterator[Step]:
    """A driver may refuse any. Their settings last until it is bound again."""
    name, shell = link.slot.id, link.session.agent.shell
    yield link.bounce
    yield partial(shell, f"ip link set {name} promisc on\nip link set {name} promisc off")
    yield from (partial(_resize, link, descriptors) for descriptors in RINGS)
    yield partial(_change_queues, link)
    yield partial(_drop_offloads, link)
    yield partial(_ethtool, link, Ethtool.TEST, OFFLINE)
    yield partial(_ethtool, link, Ethtool.RESET, EVERYTHING)
    yield from _in_shell(link, name)


def _other_commands(disk: Disk) -> None:
    """Those that carry a description of their own in place of the application's data."""
    for command in (BLKDISCARD, BLKZEROOUT):
        call = Call(Sys.IOCTL, disk.open_file(), command, struct.pack("<2Q", UNUSED, SIZE), may_fail=True)
        error = -disk.session.agent.run(call, limit=disk.session.machine.spec.limits.boot)[0].value
        if error > 0 and error != errno.EOPNOTSUPP:
            raise Inconclusive(f"{disk.table.name} did not discard or zero a range: {os.strerror(error)}")


@contextmanager
def interrupts_withheld(driver: Driver) -> Iterator[None]:
    """The driver does not hear of what the device completes, so that stays in its rings. MSI cannot be masked."""
    agent = driver.session.agent
    configure = partial(driver.session.machine.monitor.command, "proxy-configure", device=driver.slot.id)
    fd = agent.call(Sys.OPEN, f"{driver.sysfs}/config", os.O_RDONLY)
    [config] = agent.run(Call(Sys.PREAD, fd, Out(256), 256, 0))[0].buffers
    masks, at = {INTX_MASK_BYTE: INTX_MASK}, config[FIRST_CAPABILITY]
    while at:
        masks |= {at + 3: MSIX_MASK} if config[at] == MSIX else {}
        at = config[at + 1]
    for at, mask in masks.items():
        configure(offset=at, value=config[at] | mask)
    yield
    now = agent.run(Call(Sys.PREAD, fd, Out(256), 256, 0), Call(Sys.CLOSE, fd))[0].buffers[0]
    for at, mask in masks.items():
        configure(offset=at, value=now[at] & ~mask | config[at] & mask)


def of_disk(disk: Disk) -> Iterator[Step]:
    yield partial(_other_commands, disk)
    yield from _in_shell(disk, disk.path)


def through_other_domains(driver: Driver) -> Iterator[str]:
    """Give an unbound device each other type of domain that the kernel allows. Yields it once its own is back."""
    agent, file = driver.session.agent, f"{driver.sysfs}/iommu_group/type"
    own = agent.read_file(file)
    for other in ("identity", "DMA", "DMA-FQ"):
        if own and other != own and not agent.try_shell(f"echo {other} >{file}")[0]:
            if other == "identity":  # in the others, the monitor would hold the driver to the wrong claims
                with sleeps_skipped(driver.session.machine):
                    driver.attach()
                    driver.unbind()
            agent.write_file(file, own)
            yield other
