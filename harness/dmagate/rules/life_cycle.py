"""Steps that take a driver where steady I/O does not go. The monitor judges what it does there."""

import errno
import os
import shlex
import socket
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import IntEnum
from functools import partial

from dmagate.errors import Inconclusive
from dmagate.guest.disk import Disk
from dmagate.guest.driver import Driver
from dmagate.guest.session import fill
from dmagate.machine.agent import Call, Out, Sys
from dmagate.machine.clock import MOST_SKIPPED, sleeps_skipped
from dmagate.traffic.link import Link

SIOCETHTOOL, BLKDISCARD, BLKZEROOUT = 0x8946, 0x1277, 0x127F
WORDS = 16  # enough for each of ethtool's structures
RINGS = (128, 512)  # descriptors
SELF_TEST = 15 * 10**9  # nanoseconds; e1000e's sleeps for 11 s
UNUSED, SIZE = 14 << 20, 256 << 10  # a part of the disk

# It takes CONFIG_PM_DEBUG to suspend and resume every device while the machine stays awake.
# Linux's driver of virtio-iommu does not resume.
CAN_SUSPEND = """
    [ -e /sys/power/pm_test ] && grep -q freeze /sys/power/state || exit
    ! ls /sys/bus/virtio/drivers/virtio?iommu/virtio*"""
SUSPEND = (
    "echo 0 >/sys/module/suspend/parameters/pm_test_delay; "
    "echo devices >/sys/power/pm_test; echo freeze >/sys/power/state"
)
BOUNCE = "ip link set $DEVICE down; ip link set $DEVICE up"
PROMISCUOUS = "ip link set $DEVICE promisc on && ip link set $DEVICE promisc off"
OFFLINE, EVERYTHING = 1, 0xFFFF_FFFF
INTX_MASK_BYTE, INTX_MASK, FIRST_CAPABILITY, MSIX, MSIX_MASK = 5, 0x04, 0x34, 0x11, 0x40  # of configuration space


@dataclass(frozen=True)
class Step:
    command: str  # what does the same under `dmagate check`, whose guest has more programs
    run: Callable[[], object]
    sleeps: int = MOST_SKIPPED  # nanoseconds of them that are skipped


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


def _resize(link: Link, descriptors: int) -> Step | None:
    if not (ring := _ethtool(link, Ethtool.GRINGPARAM)):
        return None
    most_rx, _, _, most_tx, _, mini, jumbo, _ = ring[:8]
    rx, tx = min(descriptors, most_rx), min(descriptors, most_tx)
    resize = partial(_ethtool, link, Ethtool.SRINGPARAM, *ring[:4], rx, mini, jumbo, tx)
    return Step(f"ethtool -G $DEVICE rx {rx} tx {tx}", resize)


def resizing(link: Link) -> Step | None:
    """A step that changes the rings' size each time that it is taken, even if the last time failed."""
    small, large = (_resize(link, descriptors) for descriptors in (RINGS[0], 2 * RINGS[0]))
    if not small or not large:
        return None

    def run() -> None:
        ring = _ethtool(link, Ethtool.GRINGPARAM)
        (large if ring and ring[4] == RINGS[0] else small).run()

    return Step(f"{small.command}; {large.command}", run)


def _queue_changes(link: Link) -> Iterator[Step]:
    if (channels := _ethtool(link, Ethtool.GCHANNELS)) and channels[3] > 1:
        count = 2 if channels[7] == 1 else 1
        change = partial(_ethtool, link, Ethtool.SCHANNELS, *channels[:7], count)
        yield Step(f"ethtool -L $DEVICE combined {count}", change)


def _drop_offloads(link: Link) -> None:
    for command in (Ethtool.SRXCSUM, Ethtool.STSO, Ethtool.SGRO, Ethtool.SFLAGS):
        _ethtool(link, command, 0)


def try_step(driver: Driver, command: str) -> tuple[int, str]:
    """Returns the status and the output of a shell command that has $DEVICE and $PCI."""
    name = driver.path if isinstance(driver, Disk) else driver.slot.id
    script = f"export DEVICE={name} PCI={driver.slot.pci_address}\nsh -c {shlex.quote(command)} 2>&1"
    return driver.session.agent.try_shell(script, driver.session.machine.spec.limits.boot)


def _in_shell(driver: Driver, command: str) -> Step:
    def run() -> None:
        status, output = try_step(driver, command)
        if status:
            last = command.strip().splitlines()[-1].strip()
            raise Inconclusive(f"the step `{last}` failed: {output.strip() or status}")

    # The user's may have several lines, end in a comment, or exit.
    return Step(f"sh -c {shlex.quote(command)}" if command in driver.table.steps else command, run)


def can_suspend(driver: Driver) -> bool:
    return not driver.session.agent.try_shell(CAN_SUSPEND)[0]


def _of_any(driver: Driver) -> Iterator[Step]:
    return (_in_shell(driver, each) for each in (*([SUSPEND] if can_suspend(driver) else []), *driver.table.steps))


def of_link(link: Link) -> Iterator[Step]:
    """A driver may refuse any. Their settings last until it is bound again."""
    yield Step(BOUNCE, link.bounce)
    yield _in_shell(link, PROMISCUOUS)
    yield from filter(None, (_resize(link, descriptors) for descriptors in RINGS))
    yield from _queue_changes(link)
    offloads = " ".join(f"{name} off" for name in ("rx", "tso", "gro", "lro", "rxvlan", "txvlan", "rxhash"))
    yield Step(f"ethtool -K $DEVICE {offloads}", partial(_drop_offloads, link))
    yield Step("ethtool -t $DEVICE offline", partial(_ethtool, link, Ethtool.TEST, OFFLINE), SELF_TEST)
    yield Step("ethtool --reset $DEVICE all", partial(_ethtool, link, Ethtool.RESET, EVERYTHING))
    yield from _of_any(link)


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
    yield Step(f"blkdiscard -o {UNUSED} -l {SIZE} $DEVICE", partial(_other_commands, disk))
    yield from _of_any(disk)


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
