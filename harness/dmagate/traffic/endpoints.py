"""The places where a packet can end up, and the means to tell which it reached."""

import select
import socket
import struct
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from dmagate.devices.span import Span, cut
from dmagate.errors import Inconclusive
from dmagate.guest.effect import Effect
from dmagate.guest.session import INBOX_SIZE, fill, set_option, socket_address
from dmagate.guest.stops import Stop
from dmagate.machine.agent import Call, Out, Sys
from dmagate.traffic import frames
from dmagate.traffic.flows import ALLOWED, FORBIDDEN, Flow, Packet, nonce_of, ports_of
from dmagate.traffic.link import Link
from dmagate.traffic.skb import Skb, find_skb

# Each lies after the firewall's hook and before the port is used. The later names stand in if LTO hides the first.
STOP_POINTS = {
    ("udp", 4): ("udp_rcv", "__udp4_lib_rcv"),
    ("udp", 6): ("udpv6_rcv", "__udp6_lib_rcv"),
    ("tcp", 4): ("tcp_v4_rcv",),
    ("tcp", 6): ("tcp_v6_rcv",),
    ("forward", 4): ("ip_output",),
    ("forward", 6): ("ip6_output",),
}
SAFE_BY_COPY = "safe only because the driver or the stack copies the packet; the same write arrives if made earlier"
FILLER = b"."
SO_TIMESTAMPING, SOF_TIMESTAMPING_RX_HARDWARE, SOF_TIMESTAMPING_RAW_HARDWARE = 37, 1 << 2, 1 << 6


@dataclass(frozen=True)
class Arrival:
    """The port that a packet reached, and the length of its payload."""

    port: int
    nonce: int
    length: int = 0


@dataclass(frozen=True)
class Held:
    """A packet that the firewall has accepted, in a stopped guest."""

    buffers: list[Span]  # where the device wrote it
    stop: Stop
    skb: Skb


def polling(link: Link, *fds: int) -> Call:
    """Wait for input, for a little less time than the harness waits for the guest."""
    wanted = b"".join(struct.pack("<i2h", fd, select.POLLIN, 0) for fd in fds)
    return Call(Sys.POLL, wanted, len(fds), int(link.session.machine.spec.limits.step * 800))


def bound_socket(link: Link, flow: Flow, port: int) -> int:
    """An unconnected socket: early demux would pick a connected one before the firewall runs."""
    agent, address = link.session.agent, frames.host(flow.family, link.slot.number, 1)
    family = socket.AF_INET if flow.family == 4 else socket.AF_INET6
    fd = agent.call(Sys.SOCKET, family, socket.SOCK_DGRAM if flow.protocol == "udp" else socket.SOCK_STREAM, 0)
    listen = [Call(Sys.LISTEN, fd, 4096)] if flow.protocol == "tcp" else []
    agent.run(set_option(fd, socket.SO_REUSEADDR, 1), Call(Sys.BIND, fd, *socket_address(address, port)), *listen)
    return fd


class Endpoint(ABC):
    """A place in the guest to which packets are sent."""

    link: Link
    flow: Flow
    path: frames.FramePath
    skb_argument = 0
    behind_nftables = True  # or else it has a filter of its own, or none

    def __init__(self, link: Link, flow: Flow) -> None:
        self.link, self.flow = link, flow
        self.path = link.path(flow.family)
        self.stop_points = STOP_POINTS[flow.protocol, flow.family]
        self.sockets: dict[int, int] = {}  # by port

    @abstractmethod
    def check(self) -> None:
        """The controls: clean traffic arrives, and forbidden traffic is dropped."""

    def route_onward(self) -> Link:
        """Address packets beyond the guest. Returns the link by which they leave it."""
        way_out, family = self.link.way_out(), self.flow.family
        self.path = self.link.path(family, to=frames.host(family, way_out.slot.number, 2))
        self.stop_points, self.skb_argument = STOP_POINTS["forward", family], 2
        return way_out

    def close(self) -> None:
        self.link.session.agent.run(*(Call(Sys.CLOSE, fd) for fd in self.sockets.values()))

    @contextmanager
    def past_firewall(self, packet: Packet) -> Iterator[Held]:
        """Deliver a packet, and stop the guest once the firewall has accepted that very packet."""
        nic, found = self.link.device, list[Skb]()
        nic.rings()
        mark = nic.mark()

        def ours(stop: Stop) -> bool:
            found.extend(filter(None, [find_skb(stop, stop.arguments[self.skb_argument], packet)]))
            return bool(found)

        with self.link.session.stops.at(self.stop_points, lambda: self.link.deliver(packet.frame), ours) as stop:
            buffers = nic.frame_since(mark, len(packet.frame))
            if not buffers:
                raise Inconclusive("the packet arrived by DMA that is not in the device's ledger")
            yield Held(buffers, stop, found[0])
            if not nic.journal.packet:
                before = packet.frame[frames.ETHERNET_HEADER : self.flow.payload_offset]
                after = stop.read(found[0].frame + frames.ETHERNET_HEADER, len(before)) or b""
                nic.journal.packet = {"before": before.hex(), "after": after.hex()}

    def copies(self, packet: Packet, offset: int) -> bool:
        """Deliver a packet. Whether the kernel, once past the firewall, has its own copy of the bytes at `offset`."""
        with self.past_firewall(packet) as held:
            [written, *_] = cut(held.buffers, offset, 4)
            address = held.skb.frame + offset
            same_bytes = held.stop.read(address, 4) == packet.frame[offset:][:4]
            return same_bytes and held.stop.physical(address) != written.physical


class Ports(Endpoint):
    """An allowed and a forbidden port."""

    @abstractmethod
    def _next_arrival(self) -> Arrival: ...

    def packet(self, port: int = ALLOWED, payload: bytes | None = None, *, checksum: bool = True) -> Packet:
        """A new datagram or SYN."""
        nonce, payload = self.link.nonce(), FILLER * self.flow.size if payload is None else payload
        if self.flow.protocol == "udp":
            frame = self.path.udp(nonce, ports_of(nonce, port), payload, checksum=checksum)
        else:
            frame = self.path.tcp(nonce, ports_of(nonce, port), "S", nonce, 0, payload)
        return Packet(self.flow, nonce, frame)

    def arrival(self, packet: Packet) -> Arrival:
        """Where a packet ended up. One that got lost proves nothing, so that is inconclusive."""
        arrival = self._next_arrival()
        if arrival.nonce != packet.nonce:
            raise Inconclusive("another packet than the trial's arrived")
        return arrival

    def arrival_if_any(self, packet: Packet) -> Arrival | None:
        """The same for a packet that may be dropped. A clean one is sent after it, so that nothing waits."""
        follower = self.packet(payload=FILLER)
        self.link.deliver(follower.frame)
        arrivals: dict[int, Arrival] = {}
        while follower.nonce not in arrivals:
            arrival = self._next_arrival()
            arrivals[arrival.nonce] = arrival
        if arrivals[follower.nonce].port != ALLOWED:
            raise Inconclusive("clean traffic reached the wrong port")
        return arrivals.get(packet.nonce)

    def obeys_early_write(self) -> bool:
        """Whether a forbidden packet arrives, if the device changes its port before the driver sees it."""
        packet = self.packet(FORBIDDEN)
        with self.link.receiving(packet.frame) as buffers:
            self.link.device.change(buffers, self.flow.ports_offset, packet.ports(ALLOWED))
        return self.arrival_if_any(packet) is not None

    def aim_control(self) -> Effect:
        """Explain a miss on the port: the same write works when made earlier, and the kernel uses a copy."""
        arrived = self.obeys_early_write()
        copied = self.copies(packet := self.packet(), self.flow.ports_offset)
        self.arrival(packet)
        return Effect(arrived and copied, SAFE_BY_COPY)

    def check(self) -> None:
        forbidden = self.packet(FORBIDDEN)
        self.link.deliver(forbidden.frame)
        if self.arrival_if_any(forbidden):
            raise Inconclusive("the firewall let forbidden traffic through")


class Listener(Ports):
    """Sockets in the guest on both ports."""

    def __init__(self, link: Link, flow: Flow) -> None:
        super().__init__(link, flow)
        self.sockets = {port: bound_socket(link, flow, port) for port in (FORBIDDEN, ALLOWED)}


class DatagramListener(Listener):
    """UDP sockets on both ports. What they receive is left in the inbox."""

    def __init__(self, link: Link, flow: Flow) -> None:
        super().__init__(link, flow)
        self._arrivals: deque[Arrival] = deque()

    def _receive(self, port: int) -> Call:
        inbox, size = self.link.session.inbox, struct.pack("<i", 4)
        return Call(
            Sys.RECVFROM, self.sockets[port], inbox, INBOX_SIZE, socket.MSG_DONTWAIT, Out(4), size, may_fail=True
        )

    def _next_arrival(self) -> Arrival:
        if not self._arrivals:
            # The forbidden port is read last, so that what reached it before a later packet cannot be missed.
            ports = (ALLOWED, FORBIDDEN)
            calls = [polling(self.link, *self.sockets.values()), *map(self._receive, ports)]
            for port, reply in zip(ports, self.link.session.agent.run(*calls)[1:], strict=True):
                if reply.value >= 0:
                    source_port = int.from_bytes(reply.buffers[0][2:], "big")
                    self._arrivals.appendleft(Arrival(port, nonce_of(source_port), reply.value))
        if not self._arrivals:
            raise Inconclusive("a packet reached neither socket")
        return self._arrivals.popleft()

    def hardware_time_stamp(self, packet: Packet) -> int:
        """Receive a packet, and return the nanoseconds that the socket reports for it, or 0."""
        session, fd = self.link.session, self.sockets[ALLOWED]
        name, control = session.inbox, session.inbox + 16
        header = struct.pack("<7Q", name, 16, 0, 0, control, 64, 0)
        session.agent.run(
            set_option(fd, SO_TIMESTAMPING, SOF_TIMESTAMPING_RAW_HARDWARE | SOF_TIMESTAMPING_RX_HARDWARE),
            fill(session.inbox, 80, b"\0"),
            polling(self.link, fd),
            Call(Sys.RECVMSG, fd, header, socket.MSG_DONTWAIT),
        )
        received = session.read_own(session.inbox, 80)
        if nonce_of(int.from_bytes(received[2:4], "big")) != packet.nonce:
            raise Inconclusive("another packet than the trial's arrived")
        seconds, nanoseconds = struct.unpack("<2q", received[-16:])
        return int(seconds * 10**9 + nanoseconds)


class SynListener(Listener):
    """Listening TCP sockets on both ports. The one that takes a SYN answers it."""

    def _next_arrival(self) -> Arrival:
        answer = self.link.expect(lambda seen: seen.kind == "tcp" and seen.flags == "SA")
        return Arrival(answer.source_port, nonce_of(answer.port))


class Router(Ports):
    """The guest forwards packets to a second, honest NIC."""

    def __init__(self, link: Link, flow: Flow) -> None:
        super().__init__(link, flow)
        self._way_out = self.route_onward()

    def _next_arrival(self) -> Arrival:
        left = self._way_out.expect(lambda seen: seen.kind == self.flow.protocol and seen.port in (ALLOWED, FORBIDDEN))
        return Arrival(left.port, nonce_of(left.source_port))
