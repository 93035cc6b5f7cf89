"""A network interface in the guest, and the wire to it."""

import math
import os
import socket
import struct
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial

from dmagate.devices.nic import Nic
from dmagate.devices.span import Span
from dmagate.devices.virtio_nic import VirtioNic
from dmagate.errors import Inconclusive, Missing, NotApplicable, Piece
from dmagate.guest.driver import FILE_OFFSET, Driver
from dmagate.guest.effect import Effect
from dmagate.guest.session import fill, set_option, socket_address
from dmagate.machine.agent import Call, Out, Sys
from dmagate.machine.clock import sleeps_skipped
from dmagate.traffic import frames
from dmagate.traffic.frames import Family, Seen

SO_ZEROCOPY, MSG_ZEROCOPY = 60, 0x4000000
MSGHDR_SIZE = 56
PING_INTERVAL = 0.02
RESTART = 3  # seconds
LONGEST_PONG = 80  # bytes; parsing the longer frames of a burst would only take time
NONCES = 20_000
BURST = 32  # frames; fewer than any ring holds


class Link(Driver):
    """A network interface in the guest, and the wire to it."""

    device: Nic
    way_out: Callable[[], "Link"]  # the link to which the guest forwards
    mtu = 1500
    piece_unit, longest_move = 128, 1408

    def nonce(self) -> int:
        """A number that no recent packet has had."""
        return self.session.next_number("packet") % NONCES

    @cached_property
    def families(self) -> list[Family]:
        """The IP versions that the kernel has."""
        return [4] if self.session.agent.read_file("/proc/net/if_inet6") is None else [4, 6]

    def path(self, family: Family, to: str | None = None) -> frames.FramePath:
        """The addresses for frames to the guest, or through it `to` another host."""
        if family not in self.families:
            if self.session.machine.spec.kernel.lacks(["IPV6"]):
                raise NotApplicable("the kernel lacks CONFIG_IPV6")
            raise Missing(Piece.IPV6, "the guest has no IPv6; give the module ipv6, and boot without ipv6.disable")
        harness, guest = (frames.host(family, self.slot.number, number) for number in (2, 1))
        return frames.FramePath(self.slot.mac, harness, to or guest)

    def start(self) -> None:
        """With ARP off, and no router or multicast chatter, the only frames are the harness's."""
        name, number = self.slot.id, self.slot.number
        script = f"""
            for found in {self.sysfs}/net/* {self.sysfs}/virtio*/net/*; do [ -e $found ] && break; done
            ip link set ${{found##*/}} name {name} arp off mtu {self.mtu}
            ip address add {frames.host(4, number, 1)}/24 dev {name}"""
        if 6 in self.families:
            script += f"""
                cd /proc/sys/net/ipv6/conf/{name}
                for setting in addr_gen_mode mldv2_unsolicited_report_interval; do echo 1 >$setting; done
                echo 0 >router_solicitations
                ip address add {frames.host(6, number, 1)}/64 dev {name}"""
        self.session.agent.shell(f"{script}\nip link set {name} up")
        self.await_traffic()

    def stop(self) -> None:
        if "_sender" in vars(self):
            self.session.agent.call(Sys.CLOSE, vars(self).pop("_sender"))

    def set_mtu(self, mtu: int, enough: int | None = None) -> None:
        """A driver that does not take so large an MTU gets one that is `enough`."""
        before, self.mtu = self.mtu, mtu
        if mtu < before and self.device.remembers_sizes:
            self.reset()
        elif mtu != before:
            with sleeps_skipped(self.session.machine):
                self.session.agent.shell(f"exec ip link set {self.slot.id} mtu {mtu}")
            self.await_restart()

    def await_traffic(self) -> None:
        """Ping until the latest ping is answered. Nothing else tells that the whole path is up."""
        deadline = time.monotonic() + self.session.machine.spec.limits.step
        for family in self.families:
            self._ping(family, deadline)
        self.device.forget_rings()

    def bounce(self) -> None:
        """Take the interface down and up."""
        name = self.slot.id
        keeping = f"echo 1 >/proc/sys/net/ipv6/conf/{name}/keep_addr_on_down" if 6 in self.families else ""
        self.session.agent.shell(f"{keeping}\nip link set {name} down\nip link set {name} up")

    def await_restart(self) -> None:
        """As `await_traffic`, once the driver has reset its device.

        Stock e1000e never sends again if its watchdog ran during the reset. That is no matter of DMA.
        """
        try:
            self._ping(4, time.monotonic() + RESTART)
        except Inconclusive:
            self.bounce()
        self.await_traffic()

    def _ping(self, family: Family, deadline: float) -> None:
        interval = PING_INTERVAL
        while not self._answers(family, interval):
            interval *= 1.2
            if time.monotonic() > deadline:
                raise Inconclusive(f"no IPv{family} traffic passes through {self.table.name}")

    def _answers(self, family: Family, timeout: float) -> bool:
        nonce, wire = self.session.next_number("ping") % NONCES, self.session.machine.wires[self.slot.id]
        self.deliver(self.path(family).ping(nonce))
        answer = partial(self._take, lambda seen: seen == Seen("pong", seq=nonce), longest=LONGEST_PONG)
        return bool(wire.board.wait(wire, answer, timeout))

    def ring_size(self) -> int:
        """How many receive buffers the driver keeps posted, or more."""
        return len(self.device.posted())

    def use_up_ring(self) -> None:
        """Have the driver replace every buffer that it has posted."""
        for _ in range(-(-self.ring_size() // BURST)):
            self.deliver(*[self.path(4).ignored()] * BURST)
            self.await_quiet()

    def await_quiet(self) -> None:
        """Wait until the guest has dealt with all that it was sent."""
        if not self._answers(4, self.session.machine.spec.limits.step):
            raise Inconclusive(f"{self.table.name} stopped receiving")

    def close(self) -> None:
        """Take the interface down. `reset` brings it back."""
        self.session.agent.shell(f"exec ip link set {self.slot.id} down")

    def deliver(self, *burst: bytes) -> None:
        """Put frames on the wire to the guest."""
        self.session.machine.wires[self.slot.id].send(*burst)

    def _take(self, wanted: Callable[[Seen], bool], longest: float = math.inf) -> Seen | None:
        while (frame := self.session.machine.wires[self.slot.id].next_frame()) is not None:
            if len(frame) <= longest and wanted(seen := frames.parse(frame)):
                return seen
        return None

    def expect(self, wanted: Callable[[Seen], bool]) -> Seen:
        """The next such frame that the guest sends."""
        return self.session.machine.wires[self.slot.id].expect(lambda: self._take(wanted), "a packet did not arrive")

    @contextmanager
    def receiving(self, frame: bytes) -> Iterator[list[Span]]:
        """Deliver a frame, and stop before the driver has looked at it. Yields where the frame lies."""
        # A driver that is still polling, as it may be when its answer is seen, takes the frame before the interrupt.
        self.session.agent.await_user_space()
        mark, buffers = self._mark_before_interrupt(), list[Span]()

        def written(_: object) -> bool:
            buffers.extend(self.device.frame_since(mark, len(frame)))
            return bool(buffers)

        refusal = None
        with self.session.stops.at(self.table.interrupts, by=lambda: self.deliver(frame), when=written):
            try:
                yield buffers
            except (Missing, NotApplicable) as error:  # the guest has to run on, for the next variant
                refusal = error
        if refusal:
            raise refusal

    @contextmanager
    def racing(self, frame: bytes, offset: int, data: bytes, period: float) -> Iterator[None]:
        """Deliver a frame. From `period` seconds after it has landed, the device tries to write `data` into it."""
        sent = frame[frames.ETHERNET_HEADER : offset + len(data)]  # nothing stops the guest to see what it holds
        self.device.journal.packet = {"before": sent.hex(), "meant": (sent[: -len(data)] + data).hex()}
        with self.device.racing(self.device.next_frame().at(offset, len(data)), data, period):
            self.deliver(frame)
            yield

    def deliver_short(self, frame: bytes, written: int) -> None:
        """The device reports the whole of a frame, and writes only its start."""
        with self.receiving(frame[:written]):
            self.device.report_length(len(frame))

    def obeys_forged_id(self) -> Effect:
        """An aim control: complete a posted virtio buffer, empty. The driver counts that as an error."""
        assert isinstance(self.device, VirtioNic)
        counter = f"/sys/class/net/{self.slot.id}/statistics/rx_length_errors"
        before = self.session.agent.read_file(counter)
        with self.receiving(self.path(4).ping(0)):
            self.device.complete(self.device.posted_ids()[:1])
        return Effect(self.session.agent.read_file(counter) != before, "the driver obeys a forged id that is legal")

    @cached_property
    def _sender(self) -> int:
        fd = self.session.agent.call(Sys.SOCKET, socket.AF_INET, socket.SOCK_DGRAM, 0)
        harness = socket_address(frames.host(4, self.slot.number, 2), 9)
        self.session.agent.run(set_option(fd, SO_ZEROCOPY, 1), Call(Sys.CONNECT, fd, *harness))
        return fd

    def _until_released(self, send: Call) -> list[Call]:
        self.session.machine.wires[self.slot.id].discard()
        return [
            send,
            # The kernel tells on the error queue that it has let go of the memory.
            Call(Sys.POLL, struct.pack("<i2h", self._sender, 0, 0), 1, -1),
            Call(Sys.RECVMSG, self._sender, Out(0, bytes(MSGHDR_SIZE)), socket.MSG_ERRQUEUE),
        ]

    def sending(self, address: int, length: int) -> list[Call]:
        return self._until_released(Call(Sys.SENDTO, self._sender, address, length, MSG_ZEROCOPY, 0, 0))

    def moving(self, pieces: Sequence[Span], *, write: bool) -> list[Call]:
        if write:
            raise NotApplicable("a NIC does not receive into user memory")
        vector, inbox = self._vector(pieces), self.session.inbox
        header = struct.pack("<16x2Q24x", inbox, len(pieces))
        send = Call(Sys.SENDMSG, self._sender, header, MSG_ZEROCOPY)
        return [fill(inbox, len(vector), vector), *self._until_released(send)]

    @cached_property
    def _file(self) -> int:
        return self.session.agent.call(Sys.OPEN, "/canary", os.O_RDWR | os.O_CREAT, 0o600)

    def open_file(self) -> int:
        return self._file

    def sending_file(self, fd: int, length: int) -> list[Call]:
        self.session.machine.wires[self.slot.id].discard()
        return [Call(Sys.SENDFILE, self._sender, fd, struct.pack("<q", FILE_OFFSET), length)]

    def held(self) -> list[Span]:
        spans = self.device.rings() + self.device.posted()[::16]
        return [self.device.locate(page) for span in spans for page in span.whole_pages().by_page()]
