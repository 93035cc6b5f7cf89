"""Real I/O in bulk, with no stop point: many shapes, the paths that fail, and resets."""

import os
import socket
import struct
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import PurePosixPath
from random import Random

from dmagate.architectures.pages import page_size
from dmagate.devices.span import PIECE, Span
from dmagate.errors import Inconclusive, Missing, NotApplicable, Piece
from dmagate.guest.cpus import Cpus, on_cpu, sleeping
from dmagate.guest.disk import SWEEP_OFFSET, Disk
from dmagate.guest.driver import Driver
from dmagate.guest.monitor import DmaMonitor
from dmagate.guest.session import set_option, socket_address
from dmagate.machine.agent import Call, Sys, repeated
from dmagate.machine.clock import sleeps_skipped
from dmagate.rules import error_paths, life_cycle
from dmagate.rules.life_cycle import Step
from dmagate.rules.module_lender import ModuleLender
from dmagate.rules.sequences import LifeCycle, drawn
from dmagate.traffic import frames
from dmagate.traffic.endpoints import bound_socket
from dmagate.traffic.flows import ALLOWED, FORBIDDEN, Flow
from dmagate.traffic.link import BURST, Link
from dmagate.traffic.network import Network
from dmagate.traffic.readers import Reader

ROUNDS = 32  # of each set of shapes, on each CPU
# Around the drivers' copy thresholds, and up to the MTU; then datagrams that are sent as fragments.
RECEIVED, SENT = (0, 18, 86, 87, 214, 215, 400, 1000, 1472), (1, 100, 300, 700, 1472, 2000, 9000)
REQUESTS = ((0, 512), (1, 0), (1, 512), (2, 0), (3, 0), (8, 0), (40, 0))  # pages, and bytes more
MOST_PIECES = 16  # of a packet
PARTS = (4, 2, 6)  # of a packet whose maps fail: its head, and then pages
PART_SIZE = 256
OPENING = 5  # frames; more than a new link sends at once, as virtio takes the place that was freed last
NEW_BUFFERS = 384  # more than most rings hold
LONGEST_BURST, BURST_PAGES = 128, 7  # an unmap may take a command for each power of two, and so fill a queue of 256
LIE = "a false report, as part of the workload"
UDP_SEGMENT, CLOSED_PORT, UNREAD_PORT = 103, 7004, 7005


class Bulk:
    """Each workload returns how many packets or requests it has made."""

    def __init__(self, driver: Driver, cpus: Cpus, arena: Span, random: Random, monitor: DmaMonitor | None) -> None:
        self.driver, self._cpus, self._arena, self._random, self._monitor = driver, cpus, arena, random, monitor
        self._agent, self._limit = driver.session.agent, driver.session.machine.spec.limits.boot

    def _each_cpu(self) -> Iterator[None]:
        """The agent and the interrupts take turns, so that some buffers are mapped on one and unmapped on the other."""
        if self._cpus.count == 1 and isinstance(lacked := self._cpus.why_one(), Missing):
            self.driver.device.journal.lacked = lacked
        for cpu in reversed(range(self._cpus.count)):
            self._cpus.interrupt(cpu, self.driver.sysfs)
            self._agent.run(on_cpu(self._cpus.count - 1 - cpu))
            yield
        self._agent.run(on_cpu(0))

    @contextmanager
    def _moving_data(self, least: int) -> Iterator[None]:
        """The device makes an access for each packet or request at least."""
        mark = self.driver.device.mark()
        yield
        if (made := self.driver.device.mark() - mark) < least:
            raise Inconclusive(f"the workload did not get to the device, which made only {made} accesses")

    def _monitored(self) -> DmaMonitor:
        if not self._monitor:
            raise Missing(Piece.OPTION, "the monitor makes maps fail; build the kernel with CONFIG_KALLSYMS")
        return self._monitor

    def _failures(self, stages: Iterable[error_paths.Stage], trial: int) -> int:
        failed = error_paths.take(self.driver, self._monitored(), list(stages), trial)
        if not failed and not trial:
            raise Inconclusive("the driver made no map or allocation that could fail")
        return failed

    def _failing_in_turn(self, calls: Sequence[Call]) -> int:
        """The monitor makes each map and allocation fail that the calls lead to. Returns how many did."""
        tolerated, failed = [Call(each.number, *each.arguments, may_fail=True) for each in calls], -1
        for failing in self._monitored().failing_in_turn():
            with failing:
                self._agent.run(*tolerated, limit=self._limit)
            failed += 1
        if not failed:
            raise Inconclusive("the I/O made no map that could fail")
        return failed

    def _piece(self, length: int, unit: int) -> Span:
        offset = self._random.randrange(page_size(), self._arena.length - length, unit)
        return self._arena.at(self.driver.usable(offset), length)


class NicBulk(Bulk):
    """Packets in bulk."""

    driver: Link

    def __init__(self, net: Network, cpus: Cpus, arena: Span, random: Random, monitor: DmaMonitor | None) -> None:
        super().__init__(net.link, cpus, arena, random, monitor)
        self._net = net

    def _receive(self, shapes: Sequence[bytes], bursts: int) -> int:
        with self._moving_data(bursts * BURST // 4):  # a model may drop what its ring has no room for
            for _ in range(bursts // 4):
                self.driver.deliver(*self._random.choices(shapes, k=4 * BURST))
                self.driver.await_quiet()
        return bursts * BURST

    def _socket(self, *options: tuple[int, int, int]) -> int:
        fd = self._agent.call(Sys.SOCKET, socket.AF_INET, socket.SOCK_DGRAM, 0)
        harness = socket_address(frames.host(4, self.driver.slot.number, 2), 9)
        settings = [set_option(fd, option, value, level) for level, option, value in options]
        self._agent.run(*settings, Call(Sys.CONNECT, fd, *harness))
        return fd

    def _send(self, rounds: int) -> int:
        size = self.driver.mtu - 500
        plain, segmented = self._socket(), self._socket((socket.IPPROTO_UDP, UDP_SEGMENT, size))
        calls = [Call(Sys.WRITE, plain, self._arena.address, length) for length in SENT]
        calls.append(Call(Sys.WRITE, segmented, self._arena.address, 3 * size + 500))
        calls += self.driver.moving([self._piece(length, 1) for length in (64, 300, 700)], write=False)
        calls += self.driver.moving([self._piece(80, page_size()) for _ in range(MOST_PIECES)], write=False)
        with self._moving_data(rounds * len(calls)):
            self._agent.run(*repeated(calls, rounds), limit=self._limit)
        self._agent.run(Call(Sys.CLOSE, plain), Call(Sys.CLOSE, segmented))
        return rounds * (sum(-(-length // 1480) for length in SENT) + 6)

    def _rewind(self) -> None:
        """Start the transmit ring anew, and send one burst, so that it stands a few places past its start."""
        self.driver.reset()
        fd = self._socket((socket.IPPROTO_UDP, UDP_SEGMENT, 100))
        self._agent.run(Call(Sys.WRITE, fd, self._arena.address, 100 * OPENING), Call(Sys.CLOSE, fd))
        self._cpus.sleep(0.005)

    def _stream(self) -> None:
        """A connection that is reset with its data unacknowledged. A NIC that can, cuts this into segments itself."""
        reader = self._net.reader(Reader, Flow("tcp"), filtered=False)
        self._agent.call(Sys.WRITE, reader.fd, self._arena.address, PIECE)
        self._net.close()

    def traffic(self) -> int:
        self._net.listener(
            Flow(), filtered=False
        )  # nobody reads, so the socket first holds packets and then drops them
        paths = [self.driver.path(family) for family in self.driver.families]
        shapes = [paths[0].udp(0, (9, ALLOWED), bytes(size)) for size in RECEIVED]
        shapes += [paths[-1].udp(0, (9, ALLOWED), bytes(size)) for size in RECEIVED[:-1:2]]
        count = sum(self._receive(shapes, ROUNDS // 2) + self._send(ROUNDS) for _ in self._each_cpu())
        self._stream()
        return count

    @contextmanager
    def with_new_buffers(self, secret: bytes) -> Iterator[None]:
        """The driver takes more memory than it had, just after a secret was left in what is free."""
        self._net.listener(Flow(), filtered=False)
        self.driver.session.leave_secrets(secret)
        with self._net.buffers_replaced(max(NEW_BUFFERS, self.driver.ring_size() * 3 // 2)):
            self._send(1)
            yield

    def _dropped(self) -> int:
        """How many packets the stack has found a fault in."""
        rows = [line.split() for line in (self._agent.read_file("/proc/net/snmp") or "").splitlines()]
        counters = zip(chain(*rows[::2]), chain(*rows[1::2]), strict=True)
        return sum(int(value) for name, value in counters if name in ("InHdrErrors", "InCsumErrors", "NoPorts"))

    def errors(self) -> int:
        """Frames that the device, the driver or the stack has to drop."""
        self._net.listener(Flow(), filtered=False)
        path = self.driver.path(4)
        good = path.udp(0, (9, ALLOWED), bytes(400))
        shapes = [good[:length] for length in (14, 20, 59, 300)]
        shapes += [good[:at] + b"\x55\x55" + good[at + 2 :] for at in (0, 12, 24, 40)]  # address, type and checksums
        shapes += [good[:12] + b"\x81\x00\x00\x05" + good[12:], b"\xff" * 6 + good[6:]]
        shapes += [path.udp(0, (9, port), bytes(400)) for port in (FORBIDDEN, CLOSED_PORT)]
        shapes += [path.udp(0, (9, ALLOWED), bytes(size)) for size in (1480, 3000, 9000)]
        before, count = self._dropped(), self._receive(shapes, ROUNDS // 4)
        self._net.close()
        if self._dropped() == before:
            raise Inconclusive("none of the bad frames got as far as the guest's stack")
        return count

    def lies(self) -> int:
        """Frames of which the device says something false, and one whose descriptors it wipes once it has sent it."""
        link, nic = self.driver, self.driver.device
        told = 0
        for lie in (lies := nic.lies()):
            with link.receiving(link.path(4).ignored()), nic.journal.aside(LIE):
                lie()
            told += bool(nic.journal.actions[-1]["accepted"])
            link.deliver(link.path(4).ignored())  # for a driver that now waits for the rest of the frame
            link.await_quiet()
        mark, ring = nic.mark(), nic.transmit_descriptors()
        with link.transferring(link.sending(self._arena.address, 1024), 1024, write=False):
            sent = {access.span.address for access in nic.accesses(mark) if not access.write}
            for place, (word,) in enumerate(struct.iter_unpack("<Q", nic.fetch(ring)) if ring else ()):
                if ring and word in sent:
                    with nic.journal.aside(LIE):
                        nic.write(ring.at(8 * place, 8), bytes(8))
        if not told:
            raise Inconclusive("the device could write none of its lies")
        return len(lies) + 1

    def failed_maps(self, lender: ModuleLender) -> int:
        """The driver runs out of I/O addresses at each part of a packet in turn, and has to unmap the earlier ones."""
        if lender.reach.now().bypassed or self.driver.session.machine.bounce_pool:
            raise NotApplicable("no IOMMU translates for the device, so it cannot run out of I/O addresses")
        self._rewind()  # what a wrong unwinding does can depend on where the ring stands
        wire, lost = self.driver.session.machine.wires[self.driver.slot.id], 0
        for parts, pages in ((each, left) for each in PARTS for left in range(1, each + 1)):
            pieces = [self._arena.at(2 * number * page_size(), PART_SIZE) for number in range(1, parts)]
            calls = lender.starved(pages, self.driver.moving(pieces, write=False))
            with sleeps_skipped(self.driver.session.machine):
                self._agent.run(*calls)
            wire.board.drain()
            lost += wire.next_frame() is None
        # A shorter packet does not overwrite all that a failed one has left in the ring.
        short = Call(Sys.WRITE, fd := self._socket(), self._arena.address, 1, may_fail=True)
        for pages in range(2, PARTS[-1]):
            self._agent.run(*lender.starved(pages, self.driver.moving(pieces, write=False)), short, sleeping(0.002))
        self._agent.call(Sys.CLOSE, fd)
        # A protection whose mappings last needs no new addresses.
        return lost or self._failing_in_turn(self.driver.moving(pieces, write=False))

    def life_cycle(self, trial: int = 0) -> LifeCycle:
        """Steps in a seeded order, while frames come in and the transmit ring is in use."""
        self._net.close()
        frame = self.driver.path(4).udp(0, (9, FORBIDDEN), bytes(1000))

        def start_io() -> None:
            self._send(1)
            self.driver.deliver(*[frame] * BURST)

        steps = drawn(list(life_cycle.of_link(self.driver)), self._random, trial)
        return LifeCycle(self.driver, self._monitor, Step("ping -q -i 0.01 -s 3000 $PEER", start_io), steps)

    def _exchange(self) -> None:
        """Frames in and out, none of which is waited for, since the driver may drop them or stall."""
        path, segmented = self.driver.path(4), self._socket((socket.IPPROTO_UDP, UDP_SEGMENT, 1000))
        self.driver.deliver(*[path.udp(0, (9, FORBIDDEN), bytes(size)) for size in (18, 1000, 1000, 1000)] * BURST)
        sends = [Call(Sys.WRITE, segmented, self._arena.address, size, may_fail=True) for size in (3500, 1000)]
        self._agent.run(*sends, Call(Sys.CLOSE, segmented), sleeping(error_paths.BACKGROUND))

    def failures(self, trial: int = 0) -> int:
        """Each map and allocation fails in turn, in I/O, open, resize, resume and probe. Returns how many did."""
        self._net.close()
        io = Step("ping -q -c 128 -l 128 -s 3000 -w 1 $PEER; true", self._exchange)
        return self._failures(error_paths.of_link(self.driver, io), trial)

    def resets(self) -> int:
        """The link gets another MTU, and is taken down with packets in both rings. Only a bind brings it up."""
        self._net.close()
        self.driver.set_mtu(9000, Flow().mtu)
        shapes = [self.driver.path(4).udp(0, (9, FORBIDDEN), bytes(size)) for size in (100, 1000, 5000, 8900)]
        bound_socket(self.driver, Flow(), UNREAD_PORT)  # its packets outlive the link and the driver
        self.driver.deliver(*[self.driver.path(4).udp(0, (9, UNREAD_PORT), bytes(1000))] * 4)
        count = self._receive(shapes, 4) + self._send(2)
        self.driver.deliver(*shapes[-1:] * BURST)  # `reach.jumbo` ends on a frame that leaves some buffers unused
        segmented = self._socket((socket.IPPROTO_UDP, UDP_SEGMENT, 1000))
        with life_cycle.interrupts_withheld(self.driver):
            self._agent.run(*[Call(Sys.WRITE, segmented, self._arena.address, 3500)] * 2, Call(Sys.CLOSE, segmented))
            self.driver.close()
        self.driver.mtu = Flow().mtu
        return count


class DiskBulk(Bulk):
    """Requests in bulk."""

    driver: Disk

    def _requests(self, rounds: int) -> int:
        shapes = [[self._piece(pages * page_size() + more, 512)] for pages, more in REQUESTS]
        shapes.append([self._piece(length, 512) for length in (512, page_size(), 2 * page_size())])
        count = 0
        for pieces in shapes:
            times = rounds if pieces[0].length <= 3 * page_size() else -(-rounds // 4)
            both = [*self.driver.moving(pieces, write=False), *self.driver.moving(pieces, write=True)[-1:]]
            with self._moving_data(2 * times):
                self._agent.run(*repeated(both, times), limit=self._limit)
            count += 2 * times
        return count

    def _scattered(self) -> int:
        """Requests of as many pieces as the disk takes, which may outgrow a ring or a part of one."""
        apart = 2 * self.driver.piece_unit
        places = (number * apart % self._arena.length for number in range(self.driver.most_pieces()))
        pieces = [self._arena.at(place, self.driver.piece_unit) for place in places]
        for write in (False, True):
            self._agent.run(*self.driver.moving(pieces, write=write), limit=self._limit)
        return 2

    def _cached(self) -> None:
        """Writeback and readahead have many requests in flight at once."""
        fd, arena = self.driver.open_file(), self._arena
        writes = [
            Call(Sys.PWRITE, fd, arena.address, page_size() * (n % 5 + 1), SWEEP_OFFSET // 2 + 8 * page_size() * n)
            for n in range(24)
        ]
        forget = Call(Sys.FADVISE, fd, 0, 0, os.POSIX_FADV_DONTNEED)
        read = Call(Sys.PREAD, fd, arena.address, arena.length, SWEEP_OFFSET // 2)
        self._agent.run(*writes, Call(Sys.FDATASYNC, fd), forget, read, forget, limit=self._limit)

    def _burst(self) -> int:
        """As many reads as the disk takes at once end together, so that no map comes between their unmaps."""
        fd, queue = self.driver.open_file(), f"/sys/block/{PurePosixPath(self.driver.path).name}/queue"
        depth = int(self._agent.read_file(f"{queue}/nr_requests") or 0)
        length, apart = BURST_PAGES * page_size(), (BURST_PAGES + 1) * page_size()
        count = min(depth // 2, LONGEST_BURST, SWEEP_OFFSET // 2 // apart)
        reads = [Call(Sys.FADVISE, fd, n * apart, length, os.POSIX_FADV_WILLNEED) for n in range(count)]
        forget = Call(Sys.FADVISE, fd, 0, 0, os.POSIX_FADV_DONTNEED)
        with life_cycle.interrupts_withheld(self.driver):
            self._agent.run(*reads, sleeping(0.02), limit=self._limit)
        last = Call(Sys.PREAD, fd, self._arena.address, 512, max(count - 1, 0) * apart)
        self._agent.run(last, forget, limit=self._limit)
        return count

    def traffic(self) -> int:
        count = sum(self._requests(ROUNDS + ROUNDS // 2) for _ in self._each_cpu())
        self._cached()
        return count + self._scattered() + self._burst()

    @contextmanager
    def with_new_buffers(self, secret: bytes) -> Iterator[None]:
        self.driver.session.leave_secrets(secret)
        self._requests(1)
        self._cached()
        yield

    def errors(self) -> int:
        return self.driver.fail_requests(self._arena.at(page_size(), self._arena.length - page_size()))

    def failed_maps(self) -> int:
        """Requests of one piece and of several, in each direction."""
        pieces = [self._arena.at(2 * number * page_size(), page_size()) for number in (1, 2, 3)]
        shapes = [(some, write) for some in (pieces[:1], pieces) for write in (False, True)]
        return self._failing_in_turn([call for some, write in shapes for call in self.driver.moving(some, write=write)])

    def _read_ahead(self) -> None:
        fd, advice = self.driver.open_file(), (os.POSIX_FADV_DONTNEED, os.POSIX_FADV_WILLNEED)
        self._agent.run(*(Call(Sys.FADVISE, fd, SWEEP_OFFSET // 2, self._arena.length, each) for each in advice))

    def life_cycle(self, trial: int = 0) -> LifeCycle:
        """Steps in a seeded order, while the disk reads ahead."""
        io = Step("dd if=$DEVICE of=/dev/null bs=64k", self._read_ahead)
        steps = drawn(list(life_cycle.of_disk(self.driver)), self._random, trial)
        return LifeCycle(self.driver, self._monitor, io, steps)

    def failures(self, trial: int = 0) -> int:
        """Each map and allocation fails in turn, in I/O, resume and probe. Returns how many did."""

        def read() -> None:
            self._read_ahead()
            self._agent.run(sleeping(error_paths.BACKGROUND))

        io = Step("dd if=$DEVICE of=/dev/null bs=256k count=4; true", read)
        return self._failures(error_paths.of_disk(self.driver, io), trial)

    def resets(self) -> int:
        self.driver.reset_controller()
        return self._requests(1)
