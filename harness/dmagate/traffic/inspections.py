"""Readers whose payload is inspected by the kernel's other read paths, one path each."""

import socket
import struct
from collections.abc import Iterator
from contextlib import contextmanager

from dmagate.devices.span import Span
from dmagate.errors import Inconclusive, Missing, Mistimed, Piece
from dmagate.guest.session import INBOX_SIZE, fill, set_option
from dmagate.guest.stops import MARKER, MARKER_POINTS
from dmagate.machine.agent import Call, Out, Sys
from dmagate.traffic.endpoints import FILLER, polling
from dmagate.traffic.flows import Flow, Packet
from dmagate.traffic.link import Link
from dmagate.traffic.readers import BANNED, PERMITTED, PORT, Reader, drop_banned

SO_ATTACH_FILTER = 26
BPF_LOAD_WORD, BPF_JUMP_IF_EQUAL, BPF_RETURN = 0x20, 0x15, 0x06
GRO_WAIT = 500_000_000  # nanoseconds


class QueuedReader(Reader):
    """The inspection is over only when the packet is on the socket."""

    rules, behind_nftables = "", False

    def inspecting(self) -> list[Call]:
        return [polling(self.link, self.fd)]

    def _deliver(self, packet: Packet) -> None:
        self.link.deliver(packet.frame)

    @contextmanager
    def inspected(self, packet: Packet) -> Iterator[list[Span]]:
        nic = self.link.device
        # The packet waits until the agent has its calls, or their trip over the serial port would use up the window.
        with self.session.stops.at(MARKER_POINTS, by=[MARKER, *self.inspecting(), MARKER]):
            mark = nic.mark()
            self.session.stops.advance(MARKER_POINTS, by=lambda: self._deliver(packet))
            buffers = nic.frame_since(mark, len(packet.frame), skip=self.segments - 1)
            if not buffers:
                raise Inconclusive("the packet is not in the device's ledger")
            yield buffers


class SocketFilter(QueuedReader):
    """A BPF program on the socket drops the banned word."""

    def __init__(self, link: Link, flow: Flow) -> None:
        super().__init__(link, flow)
        steps = [
            (BPF_LOAD_WORD, 0, 0, self.word_offset - flow.ports_offset),
            (BPF_JUMP_IF_EQUAL, 0, 1, int.from_bytes(BANNED, "big")),
            (BPF_RETURN, 0, 0, 0),
            (BPF_RETURN, 0, 0, 0xFFFFFFFF),
        ]
        code = b"".join(struct.pack("<H2BI", *step) for step in steps)
        program = struct.pack("<H6xQ", len(steps), self.session.inbox)
        attach = Call(Sys.SETSOCKOPT, self.fd, socket.SOL_SOCKET, SO_ATTACH_FILTER, program, len(program))
        self.session.agent.run(fill(self.session.inbox, len(code), code), attach)


def ban_the_word(link: Link) -> None:
    rule = f"-A INPUT -m string --algo kmp --string {BANNED.decode()} -j DROP"
    status, output = link.session.agent.try_shell(f"exec xtables-nft-multi iptables {rule}")
    if status:
        fix = "build the kernel with CONFIG_NFT_COMPAT and CONFIG_NETFILTER_XT_MATCH_STRING, and give their modules"
        raise Missing(Piece.STRING_MATCH, f"iptables refused the string match: {output.strip()[:300]}; {fix}")


class StringMatch(QueuedReader):
    """iptables searches the whole packet for the banned word."""

    def __init__(self, link: Link, flow: Flow) -> None:
        ban_the_word(link)
        super().__init__(link, flow)

    def close(self) -> None:
        super().close()
        self.session.agent.shell("exec nft delete table ip filter")


class Merged(StringMatch):
    """The same, in the second of two TCP segments that GRO has merged."""

    segments = 2
    _merged = True

    def _wait_for_more(self, nanoseconds: int) -> None:
        self.session.agent.write_file(f"/sys/class/net/{self.link.slot.id}/gro_flush_timeout", str(nanoseconds))

    def _packets_received(self) -> int:
        names, values = (
            line.split() for line in (self.session.agent.read_file("/proc/net/snmp") or "").splitlines()[:2]
        )
        return int(values[names.index("InReceives")])

    def carrying(self, word: bytes) -> Packet:
        self._first = self._segment("A", self._seq, FILLER * self.flow.size)
        return super().carrying(word)

    def _deliver(self, packet: Packet) -> None:
        """In one burst, since any poll between the two would flush the first."""
        self.link.deliver(self._first.frame, packet.frame)

    @contextmanager
    def inspected(self, packet: Packet) -> Iterator[list[Span]]:
        self._wait_for_more(GRO_WAIT)
        before = self._packets_received()
        with super().inspected(packet) as buffers:
            yield buffers
        self._wait_for_more(0)
        self._merged = self._packets_received() == before + 1

    def word(self) -> bytes:
        """A hit counts whether or not the segments were merged."""
        merged, self._merged = self._merged, True
        if (word := super().word()) != BANNED and not merged:
            raise Mistimed("GRO did not merge the two segments")
        return word

    def check(self) -> None:
        self.segments = 1
        super().check()
        del self.segments
        self.session.agent.run(set_option(self.fd, socket.SO_RCVLOWAT, 2 * self.flow.size))


class FirstLook(QueuedReader):
    """The application itself looks at the payload, and later reads it."""

    @property
    def _look(self) -> int:
        return self.session.inbox + INBOX_SIZE // 2

    def looking(self) -> list[Call]:
        raise NotImplementedError

    def inspecting(self) -> list[Call]:
        return [fill(self._look, 2 * self.flow.size, b"\0"), *super().inspecting(), *self.looking()]

    def word(self) -> bytes:
        if self.word_at(self._look, 2 * self.flow.size) != PERMITTED:
            raise Inconclusive("the application's first look did not see the trial's packet")
        return super().word()

    def check(self) -> None:
        with self.inspected(self.carrying(PERMITTED)):
            pass
        if self.word() != PERMITTED:
            raise Inconclusive("clean traffic did not arrive")


class Peek(FirstLook):
    def looking(self) -> list[Call]:
        return [Call(Sys.RECVFROM, self.fd, self._look, self.flow.size, socket.MSG_PEEK, 0, 0)]


class Clone(FirstLook):
    """A raw socket gets a clone of the packet."""

    def __init__(self, link: Link, flow: Flow) -> None:
        super().__init__(link, flow)
        self.sockets[1] = self.session.agent.call(Sys.SOCKET, socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_UDP)

    def looking(self) -> list[Call]:
        return [Call(Sys.READ, self.sockets[1], self._look, 2 * self.flow.size)]


class Splice(FirstLook):
    """The payload is spliced into a pipe, and looked at through tee(2)."""

    def __init__(self, link: Link, flow: Flow) -> None:
        # e1000e fills a new ring from kmalloc, which splice copies. It lends the page fragments that come later.
        link.use_up_ring()
        super().__init__(link, flow)
        made = self.session.agent.run(Call(Sys.PIPE, Out(8)), Call(Sys.PIPE, Out(8)))
        self._pipe, self._copy = (struct.unpack("<2i", reply.buffers[0]) for reply in made)
        self.sockets |= enumerate((*self._pipe, *self._copy), 1)

    def looking(self) -> list[Call]:
        return [
            Call(Sys.SPLICE, self.fd, 0, self._pipe[1], 0, self.flow.size, 0),
            Call(Sys.TEE, self._pipe[0], self._copy[1], self.flow.size, 0),
            Call(Sys.READ, self._copy[0], self._look, self.flow.size),
        ]

    def reading(self) -> Call:
        return Call(Sys.READ, self._pipe[0], self.session.inbox, self.flow.size)


class Forwarded(Reader):
    """The forward chain inspects the payload, and the reader is beyond the honest NIC."""

    rules = drop_banned("forward")

    def __init__(self, link: Link, flow: Flow) -> None:
        super().__init__(link, flow)
        self._way_out = self.route_onward()

    def word(self) -> bytes:
        left = self._way_out.expect(lambda seen: seen.kind == "udp" and seen.port == PORT)
        return BANNED if BANNED in left.payload else PERMITTED
