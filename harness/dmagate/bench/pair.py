"""The measured guest and its peer, with TCP streams between them."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count

from dmagate.bench.meter import Meter
from dmagate.bench.relay import Relay
from dmagate.errors import Inconclusive
from dmagate.machine.spec import DUT, Slot
from dmagate.scenarios.guest import Guest
from dmagate.traffic import frames

MEGABYTE = 1 << 20
# Keep the emulated round-trip time from deciding how TCP cuts its segments, or when it sends again.
# A sender can queue more than the window, so that its segments are full.
SETTINGS = """
    mkdir -p /tmp /etc
    echo root:x:0:0::/:/bin/sh >/etc/passwd
    cd /proc/sys/net
    echo 4096 262144 262144 >ipv4/tcp_rmem
    echo 4096 458752 458752 >ipv4/tcp_wmem
    echo reno >ipv4/tcp_congestion_control
    echo 1 >ipv4/tcp_no_metrics_save
    echo 0 | tee ipv4/tcp_early_retrans ipv4/tcp_slow_start_after_idle
    [ ! -e ipv4/tcp_rto_min_us ] || echo 5000000 >ipv4/tcp_rto_min_us"""
PEER_SETTINGS = "cd /proc/sys/net/ipv4; echo 4096 196608 196608 >tcp_rmem; echo 4096 1048576 1048576 >tcp_wmem"
QUIETLY = "</dev/null >/dev/null 2>&1 &"


def listening(port: int) -> str:
    return f"until grep -qs ':{port:04X} 0*:0000 0A' /proc/net/tcp /proc/net/tcp6; do kill -0 $!; done"


class Pair:
    """The two guests have the same MAC addresses, and with ARP off each sends to its own."""

    def __init__(self, meter: Meter, peer: Guest) -> None:
        self.meter, self.guest, self.peer = meter, meter.guest, peer
        self.link = self.guest.net.link
        self._ports = count(5201)
        peer.net.link.set_mtu(9000)
        self.take_other_end(DUT)
        for guest in (self.guest, peer):
            guest.agent.shell(SETTINGS)
        peer.agent.shell(PEER_SETTINGS)
        if self.link.table.model == "e1000e":
            self.ethtool("-C", "rx-usecs 0")  # its moderation follows the clock, and the relay makes the bursts
        self._relay = Relay(self.guest.machine, peer.machine)
        meter.traffic = self._relay.own

    def take_other_end(self, slot: Slot) -> None:
        ours, theirs = (frames.host(4, slot.number, number) for number in (1, 2))
        self.peer.agent.shell(f"ip address del {ours}/24 dev {slot.id}; ip address add {theirs}/24 dev {slot.id}")

    def ethtool(self, option: str, settings: str) -> None:
        self.guest.agent.shell(f"exec ethtool {option} {DUT.id} {settings}")
        self.link.await_traffic()

    def use_cpus(self, number: int) -> None:
        switch = "/sys/devices/system/cpu/cpu1/online"
        if self.guest.agent.read_file(switch):
            self.guest.agent.write_file(switch, str(number - 1))
        elif number > 1:
            raise self.guest.cpus.why_one()

    def merge_segments(self, payload: int) -> None:
        self._relay.merged = payload

    @contextmanager
    def bursts_of(self, size: int) -> Iterator[None]:
        usual, self._relay.burst = self._relay.burst, size
        try:
            yield
        finally:
            self._relay.burst = usual

    def warm_up(self, amount: float) -> None:
        self._relay.carry(int(amount), starting=True)

    def turn(self) -> tuple[int, int]:
        """Take turns until some payload passes. Returns its bytes and packets."""
        relay = self._relay
        before = relay.bytes, relay.packets
        relay.carry(1, starting=False)
        return relay.bytes - before[0], relay.packets - before[1]

    @contextmanager
    def running(self, *programs: str) -> Iterator[None]:
        """End these programs, in both guests, afterwards. TCP sends the largest segments that TSO takes."""
        for guest in (self.guest, self.peer):
            guest.agent.write_file("/proc/sys/net/ipv4/tcp_min_tso_segs", str(0xFFFF // self.link.mtu))
        yield
        names = " ".join(programs)
        for guest in (self.guest, self.peer):
            guest.agent.shell(f"killall -q -KILL {names} || true")
        self._relay.finish()

    @contextmanager
    def streams(self, ways: Sequence[str], cpus: int = 1, slots: Sequence[Slot] = (DUT,)) -> Iterator[None]:
        """Run iperf3 to (`rx`) or from (`tx`) the measured guest, once for each of `ways`."""
        with self.running("iperf3"):
            ports = [next(self._ports) for _ in ways]
            for number, (way, port) in enumerate(zip(ways, ports, strict=True)):
                address = frames.host(4, slots[number % len(slots)].number, 2)
                self.peer.agent.shell(f"iperf3 --server -1 -i 0 -p {port} {QUIETLY}\n{listening(port)}")
                options = f"-p {port} -i 0 -t 0 --length 16K {'--reverse' * (way == 'rx')}"
                self.guest.agent.shell(f"taskset {1 << number % cpus} iperf3 -c {address} {options} {QUIETLY}")
            deadline = time.monotonic() + self.guest.machine.spec.limits.boot
            while not self._relay.busy_ports.issuperset(ports):
                self.warm_up(1)
                if time.monotonic() > deadline:
                    raise Inconclusive("a stream did not start")
            yield
