"""What the guest does while its device reports false values: it binds the driver, and then does a little I/O.

Every trial runs the rest of it again, so it is made of bare system calls. Sleeping costs nothing in a branch.
"""

import mmap
import os
import select
import socket
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from dmagate.errors import Inconclusive
from dmagate.guest.cpus import sleeping
from dmagate.guest.disk import ASK_PIECES, Disk, most_pieces
from dmagate.guest.driver import Driver
from dmagate.guest.generic_disk import FIND
from dmagate.guest.other import Other
from dmagate.guest.session import INBOX_SIZE, socket_address
from dmagate.machine.agent import Call, Out, Sys
from dmagate.traffic import frames
from dmagate.traffic.flows import Flow
from dmagate.traffic.link import Link
from dmagate.values.branch import Branch, Step

SIOCSIFFLAGS, SIOCSIFADDR, SIOCSIFMTU, IFF_UP, IFF_NOARP = 0x8914, 0x8916, 0x8922, 1, 0x80
FIRST_FD, MOST_FDS = 4, 200  # after the agent's own
PORT = 7005
SETTLING, WAIT_MS = 2.5, 20  # for a link or a disk to come up, and for a frame
CLAIMS = (1600, 2100, 3100, 4200, 8300, 16500, 65000)  # each a little more than a usual buffer holds
CUT = 300  # bytes of such a frame that there really are
DISK_MEMORY, PIECES = 1 << 20, 320  # more of them than a usual ring has entries


class Phase(Enum):
    SET_UP = auto()  # what a value does may show only in the I/O that follows
    IO = auto()
    CLAIM = auto()  # a frame's headers claim `Part.surplus` bytes more than it has


@dataclass(frozen=True)
class Part(Step):
    phase: Phase = Phase.IO
    surplus: int = 0


def _shell(branch: Branch, script: str) -> list[str]:
    call = Call(Sys.SHELL, script, Out(4096, trimmed=True), 4096, Out(4))
    return branch.run(call)[0].buffers[0].decode(errors="replace").split()


def _received(fd: int, inbox: int, count: int = 1, *, may_fail: bool = False) -> list[Call]:
    wait = Call(Sys.POLL, struct.pack("<i2h", fd, select.POLLIN, 0), 1, WAIT_MS)
    return [wait, Call(Sys.RECVFROM, fd, inbox, INBOX_SIZE, socket.MSG_DONTWAIT, 0, 0, may_fail=may_fail)] * count


def _of_link(link: Link, branch: Branch, bind: Call) -> Iterator[Part]:
    path, inbox = link.path(4), link.session.inbox
    [fd] = (each.value for each in branch.run(Call(Sys.SOCKET, socket.AF_INET, socket.SOCK_DGRAM, 0)))
    branch.run(Call(Sys.BIND, fd, *socket_address("0.0.0.0", PORT)), bind)
    quiet = "{ echo 1 >/proc/sys/net/ipv6/conf/default/disable_ipv6; } 2>/dev/null"
    find = f"for found in {link.sysfs}/net/* {link.sysfs}/virtio*/net/*; do [ -e $found ] && echo ${{found##*/}}; done"
    if not (names := _shell(branch, f"{quiet}\n{find}")):
        raise Inconclusive(f"{link.table.name} has no interface once its driver is bound again")

    def setting(command: int, value: bytes, *, may_fail: bool = False) -> Call:
        return Call(Sys.IOCTL, fd, command, struct.pack("<16s24s", names[0].encode(), value), may_fail=may_fail)

    def frame(length: int) -> bytes:
        return path.udp(0, (PORT, PORT), bytes(length - Flow().payload_offset), checksum=False)

    def send(length: int) -> Call:
        return Call(Sys.SENDTO, fd, inbox, length, socket.MSG_DONTWAIT, *socket_address(path.source, PORT))

    address = setting(SIOCSIFADDR, socket_address(frames.host(4, link.slot.number, 1), 0)[0])
    up = setting(SIOCSIFFLAGS, struct.pack("<H", IFF_UP | IFF_NOARP))
    yield Part([bind, address, up, sleeping(SETTLING)], phase=Phase.SET_UP)
    yield Part(_received(fd, inbox), [frame(1400)])
    yield Part([send(1400), send(64), sleeping(WAIT_MS / 1000), send(64)])
    yield Part(_received(fd, inbox, 3), [frame(64), frame(200), frame(700)])
    # A model may pass a frame of several buffers, whatever the MTU is.
    yield Part(_received(fd, inbox, may_fail=True), [frame(5000)])
    for claim in CLAIMS:
        yield Part(_received(fd, inbox, may_fail=True), [frame(claim)[:CUT]], Phase.CLAIM, claim - CUT)
    yield Part([setting(SIOCSIFMTU, struct.pack("<i", 9000), may_fail=True), sleeping(SETTLING)], phase=Phase.SET_UP)
    yield Part(_received(fd, inbox, may_fail=True), [frame(8000)])
    yield Part(_received(fd, inbox, may_fail=True), [frame(1400)])


def _of_disk(disk: Disk, branch: Branch, bind: Call) -> Iterator[Part]:
    flags, page = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | mmap.MAP_POPULATE, disk.session.machine.spec.kernel.page_size
    mapping = Call(Sys.MMAP, 0, DISK_MEMORY, mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, 0)
    memory, fd, *_ = (each.value for each in branch.run(mapping, Call(Sys.OPEN, "/", 0), bind, sleeping(SETTLING)))
    if not (names := _shell(branch, FIND)):
        raise Inconclusive(f"no disk appeared behind {disk.table.name} once its driver was bound again")
    close, opening = Call(Sys.CLOSE, fd), Call(Sys.OPEN, f"/dev/{names[0]}", os.O_RDWR | os.O_DIRECT)
    branch.run(close)
    count = min(PIECES, most_pieces(" ".join(_shell(branch, ASK_PIECES.format(names[0])))))
    pieces = b"".join(struct.pack("<2Q", memory + 2 * number * 512, 512) for number in range(count))
    scattered = Call(Sys.PWRITEV, fd, memory + DISK_MEMORY // 2, count, 0, 0)
    branch.run(Call(Sys.FILL, memory + DISK_MEMORY // 2, len(pieces), pieces, len(pieces)))
    yield Part([bind, sleeping(SETTLING), opening], phase=Phase.SET_UP)
    yield Part([Call(Sys.PWRITE, fd, memory, page, 0)])
    yield Part([Call(Sys.PREAD, fd, memory, 4 * page, 0)])
    yield Part([Call(Sys.FDATASYNC, fd), Call(Sys.PREAD, fd, memory, page, 0)])
    yield Part([scattered])
    yield Part([Call(Sys.PREAD, fd, memory, page, 0), close])


def _of_other(other: Other, branch: Branch, bind: Call) -> Iterator[Part]:
    fd = branch.run(Call(Sys.OPEN, "/", 0), bind)[0].value
    branch.run(Call(Sys.CLOSE, fd))
    yield Part([bind, sleeping(SETTLING)], phase=Phase.SET_UP)
    yield Part(other.working(fd))


def prepare(driver: Driver, branch: Branch) -> Sequence[Part]:
    """Leaves the branch with no driver on the device, and with the workload's code translated."""
    address = driver.slot.pci_address
    closes = (Call(Sys.CLOSE, fd, may_fail=True) for fd in range(FIRST_FD, MOST_FDS))
    opens = (Call(Sys.OPEN, f"{driver.folder}/{name}", os.O_WRONLY) for name in ("bind", "unbind"))
    fds = [each.value for each in branch.run(*closes, *opens)[-2:]]
    bind, unbind = (Call(Sys.PWRITE, fd, address, len(address), 0) for fd in fds)
    branch.run(unbind, sleeping(SETTLING))
    match driver:
        case Link():
            parts = list(_of_link(driver, branch, bind))
        case Disk():
            parts = list(_of_disk(driver, branch, bind))
        case _:
            assert isinstance(driver, Other)
            parts = list(_of_other(driver, branch, bind))
    resting = Step([unbind, sleeping(SETTLING)])
    branch.play([resting, *parts, resting], keep=True)
    return parts
