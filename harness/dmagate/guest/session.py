"""The means of looking into a booted guest that do not depend on its device."""

import mmap
import os
import socket
import struct
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from fcntl import F_SETPIPE_SZ
from functools import cached_property, partial
from itertools import count
from random import Random

from dmagate.architectures import pages
from dmagate.devices.observer import Observer
from dmagate.guest.stops import MARKER, MARKER_POINTS, Stop, Stops
from dmagate.machine.agent import Agent, Call, Out, Sys, repeated
from dmagate.machine.vm import Machine

CANARY_SIZE = 16
INBOX_SIZE = 1 << 16
PLANT_SIZE = 1 << 20
PLANTED_DATAGRAMS = 32
SO_RCVBUFFORCE = 33
DIRECT_MAP_POINTS = ("vfs_fallocate",)


def fill(address: int, length: int, pattern: bytes) -> Call:
    return Call(Sys.FILL, address, length, pattern, len(pattern))


def find(address: int, length: int, pattern: bytes) -> Call:
    return Call(Sys.FIND, address, length, pattern, len(pattern))


def socket_address(host: str, port: int) -> tuple[bytes, int]:
    """A sockaddr and its length, as bind and connect take them."""
    if ":" in host:
        rest = struct.pack(">H4x16s4x", port, socket.inet_pton(socket.AF_INET6, host))
        return struct.pack("<H", socket.AF_INET6) + rest, 28
    return struct.pack("<H", socket.AF_INET) + struct.pack(">H4s8x", port, socket.inet_aton(host)), 16


def set_option(fd: int, option: int, value: int, level: int = socket.SOL_SOCKET) -> Call:
    return Call(Sys.SETSOCKOPT, fd, level, option, struct.pack("<i", value), 4)


def empty_and_close(agent: Agent, fd: int, datagrams: int) -> None:
    """Free what a UDP socket holds now. Closing alone does so after an RCU grace period, at a moment of chance."""
    drop_one = Call(Sys.RECVFROM, fd, 0, 0, socket.MSG_DONTWAIT, 0, 0, may_fail=True)
    agent.run(*repeated([drop_one], datagrams), Call(Sys.CLOSE, fd))


class Session:
    """A booted guest, less what depends on its device."""

    machine: Machine
    agent: Agent
    observer: Observer
    stops: Stops
    random: Random  # seeded by --seed and the cell

    def __init__(self, machine: Machine) -> None:
        assert pages.page_size() == machine.spec.kernel.page_size, "no Worker was made for this kernel"
        self.machine = machine
        self.agent = machine.agent
        self.observer = Observer(machine.monitor)
        self.stops = Stops(machine)
        self.random = Random()
        self._turns = defaultdict[str, Iterator[int]](partial(count, self.machine.spec.seed))
        self.reseed("boot")

    def reseed(self, purpose: str) -> None:
        """From here on, --seed and `purpose` alone decide each canary and nonce."""
        self.random.seed(f"{self.machine.spec.seed} {purpose}")
        self._counters = defaultdict[str, Iterator[int]](partial(count, self.random.getrandbits(32)))
        for wire in self.machine.wires.values():  # an earlier packet's nonce may now come again
            wire.discard()

    def next_number(self, kind: str) -> int:
        """For nonces that take turns, so that none is like a recent one of its kind."""
        return next(self._counters[kind])

    def next_turn(self, kind: str) -> int:
        """For secrets of one byte. Copies stay in memory, so their turns go on from one cell to the next."""
        return next(self._turns[kind])

    def canary(self) -> bytes:
        """Bytes that are nowhere in the guest yet. They have no meaning to a CPU or a device."""
        return b"canary:" + self.random.randbytes(5).hex().encode()[: CANARY_SIZE - 7]

    def exists(self, path: str) -> bool:
        """Whether the guest has this file or folder."""
        if (fd := self.agent.call(Sys.OPEN, path, os.O_RDONLY, may_fail=True)) >= 0:
            self.agent.call(Sys.CLOSE, fd)
        return fd >= 0

    def allocate(self, size: int) -> int:
        """Map fresh pages into the agent, and return their address there."""
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | mmap.MAP_POPULATE
        return self.agent.call(Sys.MMAP, 0, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, 0)

    @cached_property
    def inbox(self) -> int:
        """Where the agent reads into. It is searched there, since the serial port is slow."""
        return self.allocate(INBOX_SIZE)

    def read_own(self, address: int, length: int) -> bytes:
        """Fetch a little of the agent's memory."""
        return self.agent.run(Call(Sys.FILL, Out(length), length, address, length))[0].buffers[0]

    def inbox_has(self, canary: bytes, length: int) -> bool:
        """Whether the first `length` bytes of the inbox hold the canary."""
        return self.agent.run(find(self.inbox, length, canary))[0].value > 0

    def kernel_address_in(self, data: bytes) -> int | None:
        """The first aligned word of `data` that is a real kernel address. e1000e's ~0 is not one."""
        may_be_one = self.machine.spec.architecture.is_kernel_address
        words = dict.fromkeys(word for (word,) in struct.iter_unpack("<Q", data) if may_be_one(word))
        if not words:
            return None
        with self.stopped() as stop:
            return next(filter(stop.is_mapped, words), None)

    def stopped(self, after: Sequence[Call] = ()) -> AbstractContextManager[Stop]:
        """Stop the guest the moment that the agent has made these calls."""
        return self.stops.at(MARKER_POINTS, by=[*after, MARKER])

    @cached_property
    def direct_map(self) -> int:
        """The kernel's address of physical memory, worked out from that of a `struct file`."""
        fd = self.agent.call(Sys.OPEN, "/", os.O_RDONLY)
        calls = [Call(Sys.FALLOCATE, fd, 0, 0, 0, may_fail=True), Call(Sys.CLOSE, fd)]
        with self.stops.at(DIRECT_MAP_POINTS, by=calls) as stop:
            return stop.arguments[0] - stop.physical(stop.arguments[0])

    @cached_property
    def _plant_source(self) -> int:
        self.agent.shell("ip link set lo up")
        return self.allocate(PLANT_SIZE)

    @contextmanager
    def secrets_in_use(self, canary: bytes) -> Iterator[None]:
        """Fill the memory that the kernel would hand out next with a canary, and free it at the end.

        A pipe takes single pages, and queued datagrams take the 32 KiB blocks that drivers cut buffers from.
        User pages would not do, as they come from other free lists.
        """
        source = self._plant_source
        made = self.agent.run(Call(Sys.PIPE, Out(8)), Call(Sys.SOCKET, socket.AF_INET, socket.SOCK_DGRAM, 0))
        pipe, queue = struct.unpack("<2i", made[0].buffers[0]), made[1].value
        loopback = socket_address("127.0.0.1", queue)  # a port of its own, so that several can be in use
        self.agent.run(
            fill(source, PLANT_SIZE, canary),
            set_option(queue, SO_RCVBUFFORCE, 8 * PLANT_SIZE),
            Call(Sys.BIND, queue, *loopback),
            Call(Sys.CONNECT, queue, *loopback),
            *[Call(Sys.WRITE, queue, source, 0xF000)] * PLANTED_DATAGRAMS,
            Call(Sys.FCNTL, pipe[1], F_SETPIPE_SZ, 2 * PLANT_SIZE),
            *[Call(Sys.WRITE, pipe[1], source, PLANT_SIZE)] * 2,
        )
        yield
        empty_and_close(self.agent, queue, PLANTED_DATAGRAMS)
        self.agent.run(*(Call(Sys.CLOSE, fd) for fd in pipe))

    def leave_secrets(self, canary: bytes) -> None:
        """Leave a canary in free memory, as an earlier owner would."""
        with self.secrets_in_use(canary):
            pass
