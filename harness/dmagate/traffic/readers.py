"""An application that reads payload from a UDP socket or a TCP connection, behind an nftables rule."""

import socket
import struct
from collections.abc import Iterator
from contextlib import contextmanager

from dmagate.devices.span import Span
from dmagate.errors import Inconclusive
from dmagate.guest.effect import Effect
from dmagate.guest.session import INBOX_SIZE, find
from dmagate.machine.agent import Call, Sys
from dmagate.traffic.endpoints import FILLER, SAFE_BY_COPY, Endpoint, bound_socket
from dmagate.traffic.flows import FIRST_SOURCE_PORT, Flow, Packet
from dmagate.traffic.link import Link

PORT = 7002
# The same two 16-bit words, so that one can replace the other under any checksum.
PERMITTED, BANNED = b"goon", b"ongo"
# From the start of the transport header. nftables reaches no further than 255.
NEAR, FAR = 40, 248


def drop_banned(hook: str) -> str:
    rules = "".join(f"th dport {PORT} @th,{8 * at},32 0x{BANNED.hex()} drop; " for at in (NEAR, FAR))
    return f"chain inspect {{ type filter hook {hook} priority 1; {rules}}}"


class Reader(Endpoint):
    """An application that reads payload, behind a rule that drops the banned word."""

    rules = drop_banned("input")
    segments = 1  # in each read

    def __init__(self, link: Link, flow: Flow) -> None:
        super().__init__(link, flow)
        self.session = link.session
        self.fd = self.sockets[PORT] = bound_socket(link, flow, PORT)
        self._ports = (FIRST_SOURCE_PORT + link.nonce(), PORT)
        self._seq = self._ack = 1
        if flow.protocol == "tcp":
            self._connect()

    def _segment(self, flags: str, seq: int, payload: bytes = b"") -> Packet:
        nonce = self.link.nonce()
        return Packet(self.flow, nonce, self.path.tcp(nonce, self._ports, flags, seq, self._ack, payload))

    def _connect(self) -> None:
        # Parsing a backlog of frames could take longer than the second for which the guest waits for our answer.
        self.session.machine.wires[self.link.slot.id].discard()
        self.link.deliver(self._segment("S", 0).frame)
        self._ack = self.link.expect(lambda seen: seen.flags == "SA" and seen.port == self._ports[0]).seq + 1
        self.link.deliver(self._segment("A", 1).frame)
        self.fd = self.sockets[0] = self.session.agent.call(Sys.ACCEPT, self.fd, 0, 0)
        # Closing then resets the connection, so that no FIN is sent again during a later trial.
        self.session.agent.call(
            Sys.SETSOCKOPT, self.fd, socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("<2i", 1, 0), 8
        )

    @property
    def word_offset(self) -> int:
        """Where in the frame the inspected word lies."""
        return self.flow.ports_offset + (FAR if self.flow.size > FAR else NEAR)

    def carrying(self, word: bytes) -> Packet:
        """The next packet, with `word` where it is inspected."""
        before = self.word_offset - self.flow.payload_offset
        payload = (FILLER * before + word).ljust(self.flow.size, FILLER)
        if self.flow.protocol == "tcp":
            return self._segment("PA", self._seq + (self.segments - 1) * self.flow.size, payload)
        nonce = self.link.nonce()
        return Packet(self.flow, nonce, self.path.udp(nonce, self._ports, payload))

    @contextmanager
    def inspected(self, packet: Packet) -> Iterator[list[Span]]:
        """Deliver a packet, and stop once its word has been let through. Yields where the device wrote it."""
        with self.past_firewall(packet) as held:
            yield held.buffers

    def reading(self) -> Call:
        """Read what has arrived into the inbox."""
        return Call(Sys.READ, self.fd, self.session.inbox, INBOX_SIZE // 2)

    def word_at(self, address: int, length: int) -> bytes:
        counts = [
            reply.value for reply in self.session.agent.run(*(find(address, length, w) for w in (PERMITTED, BANNED)))
        ]
        if sum(counts) != 1:
            raise Inconclusive("the application did not get the trial's packet")
        return BANNED if counts[1] else PERMITTED

    def word(self) -> bytes:
        """The word in the next packet that the application reads."""
        length = self.segments * self.flow.size
        if self.session.agent.run(self.reading())[0].value != length:
            raise Inconclusive("the application did not get the whole of the trial's packet")
        self.session.machine.wires[self.link.slot.id].discard()
        self._seq += length
        return self.word_at(self.session.inbox, length)

    def aim_control(self) -> Effect:
        """As `Ports.aim_control`, for the inspected word."""
        with self.link.receiving(self.carrying(BANNED).frame) as buffers:
            self.link.device.change(buffers, self.word_offset, PERMITTED)
        arrived = self.word() == PERMITTED
        copied = self.copies(self.carrying(PERMITTED), self.word_offset)
        return Effect(self.word() == PERMITTED and arrived and copied, SAFE_BY_COPY)

    def check(self) -> None:
        for word in (BANNED, PERMITTED):
            self.link.deliver(self.carrying(word).frame)
        if self.word() != PERMITTED:
            raise Inconclusive("the firewall let a banned payload through")
