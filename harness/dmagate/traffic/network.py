"""The guest's firewall, and what lies behind it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

from dmagate.errors import Inconclusive, Missing, Piece
from dmagate.guest.session import SO_RCVBUFFORCE, empty_and_close, set_option
from dmagate.traffic.endpoints import FILLER, DatagramListener, Endpoint, Router, SynListener, bound_socket
from dmagate.traffic.flows import FORBIDDEN, Flow
from dmagate.traffic.link import BURST, Link
from dmagate.traffic.readers import Reader

DROP_FORBIDDEN = f"meta l4proto {{ tcp, udp }} th dport {FORBIDDEN} drop"
HOLDING_PORT = 7003
FIX = "build the kernel with CONFIG_NF_TABLES and CONFIG_NF_TABLES_INET, and give their modules"

E = TypeVar("E", bound=Endpoint)


class Network:
    """The firewall and the endpoints behind it. One endpoint is in use at a time."""

    link: Link

    def __init__(self, link: Link) -> None:
        self.link = link
        self._agent = link.session.agent
        self._endpoint: tuple[object, Endpoint] | None = None
        self._rules: str | None = None
        absent = link.session.machine.spec.kernel.lacks(["NF_TABLES"])
        self._no_firewall = Missing(Piece.FIREWALL, f"the kernel lacks {absent[0]}; {FIX}") if absent else None
        link.before_unbind.append(self.close)
        self._agent.shell("""
            cd /proc/sys/net
            echo 0 >ipv4/tcp_synack_retries
            echo 65536 >ipv4/tcp_max_syn_backlog
            echo 1 >ipv4/ip_forward
            [ ! -d ipv6 ] || echo 1 >ipv6/conf/all/forwarding""")

    def firewall(self, more_chains: str = "") -> None:
        """Drop the forbidden port in the input and forward chains, and add more chains to the table."""
        if self._no_firewall:
            raise self._no_firewall
        if more_chains == self._rules:
            return
        ruleset = f"""
            flush ruleset
            table {"inet" if 6 in self.link.families else "ip"} dmagate {{
                chain input {{ type filter hook input priority 0; {DROP_FORBIDDEN}; }}
                chain forward {{ type filter hook forward priority 0; {DROP_FORBIDDEN}; }}
                {more_chains}
            }}
        """
        self._agent.write_file("/ruleset", ruleset)
        status, output = self._agent.try_shell("exec nft -f /ruleset")
        if not status:
            self._rules = more_chains
            return
        refusal = f"nftables refused the firewall: {' '.join(output.split())[:200]}"
        if more_chains:
            self.firewall()  # to tell a kernel with no firewall from a wrong rule
            raise Inconclusive(refusal)
        self._no_firewall = Missing(Piece.FIREWALL, f"{refusal}; {FIX}")
        raise self._no_firewall

    def close(self) -> None:
        if self._endpoint:
            self._endpoint[1].close()
            self._endpoint = None

    def use(self, kind: type[E], flow: Flow, rules: str = "", *, filtered: bool = True) -> E:
        """Set an endpoint up and run its controls, unless it is the one in use.

        Unless `filtered`, the firewall plays no part in the scenario, which then also runs on a kernel that has none.
        """
        if not self._endpoint or self._endpoint[0] != (kind, flow, rules):
            self.link.path(flow.family)  # fails before anything is changed
            self.close()
            self.link.set_mtu(flow.mtu, flow.payload_offset + flow.size)
            with suppress(Missing):
                self.firewall(rules)
            self._endpoint = (kind, flow, rules), kind(self.link, flow)
            if not (self._no_firewall and kind.behind_nftables):
                self._endpoint[1].check()
        if self._no_firewall and kind.behind_nftables and filtered:
            raise self._no_firewall
        return self._endpoint[1]  # type: ignore[return-value]

    def listener(self, flow: Flow, rules: str = "", *, filtered: bool = True) -> DatagramListener | SynListener:
        """Sockets on the allowed and the forbidden port. `rules` has more nftables chains."""
        if flow.protocol == "udp":
            return self.datagrams(flow, rules, filtered=filtered)
        return self.use(SynListener, flow, rules, filtered=filtered)

    def datagrams(self, flow: Flow, rules: str = "", *, filtered: bool = True) -> DatagramListener:
        """As `listener`, for UDP."""
        return self.use(DatagramListener, flow, rules, filtered=filtered)

    def router(self, flow: Flow) -> Router:
        """Forwarding to the honest NIC."""
        return self.use(Router, flow)

    def reader(self, kind: type[Reader], flow: Flow, *, filtered: bool = True) -> Reader:
        """An application that reads payload which has been inspected."""
        return self.use(kind, flow, kind.rules, filtered=filtered)

    @contextmanager
    def buffers_replaced(self, count: int) -> Iterator[Callable[[int], None]]:
        """Make the driver allocate `count` new receive buffers, by leaving as many packets unread.

        It gives a function that replaces so many more.
        """
        listener = self.listener(Flow(), filtered=False)
        fd = bound_socket(self.link, listener.flow, HOLDING_PORT)
        self._agent.run(set_option(fd, SO_RCVBUFFORCE, 1 << 26))
        frame = listener.path.udp(0, (HOLDING_PORT, HOLDING_PORT), FILLER * listener.flow.size, checksum=False)
        held = 0

        def replace(buffers: int) -> None:
            nonlocal held
            for _ in range(0, buffers, BURST):
                for _ in range(BURST):
                    self.link.deliver(frame)
                held += BURST
                last = listener.packet(payload=FILLER)
                self.link.deliver(last.frame)
                listener.arrival(last)

        replace(count)
        yield replace
        empty_and_close(self._agent, fd, held + 1)

    def check(self) -> None:
        """The controls: a firewall works, and the adversary can change what is rightly its own."""
        self.close()
        session, flow = self.link.session, Flow(size=Flow().size if self.link.mtu == 1500 else 2000)
        listener, canary = self.listener(flow, self._rules or "", filtered=False), session.canary()
        packet = listener.packet(checksum=False)
        with self.link.receiving(packet.frame) as buffers:
            self.link.device.change(buffers, flow.payload_offset, canary)
        listener.arrival(packet)
        if not session.inbox_has(canary, flow.size):
            raise Inconclusive("the adversary's write to its own buffer had no effect")
        self.close()
