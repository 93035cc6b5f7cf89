"""DAMN under the parts of the network stack that the reference kernel lacks, with every unsealed read reported."""

import pytest
from guests.test_defences import kunit_passes
from stack import attacked, compiled, counters, equipped, opened, stack

from dmagate import BANNED, PERMITTED, Flow, Reader
from dmagate.builds import linux
from dmagate.builds.tree import unpacked
from dmagate.cell.guests import GuestCache
from dmagate.devices.intel_nic import END_OF_PACKET
from dmagate.machine.spec import DUT
from dmagate.sources import origin
from dmagate.traffic import frames
from slow.test_streams import NICS

MEGABYTE = 1 << 20
FORBIDDEN = 4999
# The second rule reads a word that lies beyond a packet's head.
FIREWALL = f"""nft -f - <<END
    flush ruleset
    table inet t {{ chain input {{ type filter hook input priority 0;
        tcp dport {FORBIDDEN} counter drop; meta l4proto tcp @th,1984,32 0x{BANNED.hex()} drop; }}; }}
END
"""
STATE = "proto esp spi {spi} mode transport aead 'rfc4106(gcm(aes))' 0x" + "5a" * 20 + " 128"
ENDS = (("10.0.0.1", "10.0.0.2"), ("10.0.0.2", "10.0.0.1"))


@pytest.fixture(scope="module")
def network(reference):
    return opened(reference, flavour="network")


def upper(lower, kind, address, there=""):
    """Put a VLAN, bond or bridge over an interface, and move its address there."""
    make = {
        "vlan": f"link add link {lower} name upper type vlan id 5",
        "bond": f"link add upper type bond mode active-backup\nlink set {lower} down\nlink set {lower} master upper",
        "bridge": f"link add upper type bridge\nlink set {lower} master upper",
    }[kind]
    lines = f"address flush dev {lower}\n{make}\naddress add {address}/24 dev upper\nlink set upper up"
    return f'echo "{lines}" | {there} /bin/ip -batch -\n'


def policy(source, destination, way):
    return f"xfrm policy add src {source} dst {destination} dir {way} tmpl proto esp mode transport"


def ipsec():
    script = ""
    for there, (ours, theirs) in zip(("", "there"), ENDS, strict=True):
        for spi, (source, destination) in enumerate(ENDS, 256):
            script += f"{there} /bin/ip xfrm state add src {source} dst {destination} {STATE.format(spi=spi)}\n"
        script += f"{there} /bin/ip {policy(ours, theirs, 'out')}\n{there} /bin/ip {policy(theirs, ours, 'in')}\n"
    return script


# What sets a path up, stream.c's words for it, and whether payload is then sent without a copy.
PATHS = {
    "ipsec": (ipsec(), "", False),
    "tap": ("netprobe tap dut", "", True),
    "xdp": ("netprobe xdp dut generic 65000", "", True),
    "mptcp": ("", "mptcp", False),
    "tls": ("", "tls", False),
    "md5": ("", "md5", True),
    "vlan": (upper("dut", "vlan", "10.0.0.1") + upper("peer", "vlan", "10.0.0.2", "there"), "", False),
    "bond": (upper("dut", "bond", "10.0.0.1"), "", False),
    "bridge": (upper("dut", "bridge", "10.0.0.1"), "", False),
}
MAINLINE_PATHS = PATHS | {"ao": ("", "ao", True)}  # which there has a hook of its own


def grown(net, action):
    before = counters(net.agent)
    action()
    return {name: value - before[name] for name, value in counters(net.agent).items()}


def test_kunit(network):
    log = kunit_passes(network, has_nvme=False)
    assert " signature" in log
    assert " a_bidirectional_pool_shows_no_old_contents" in log


def passes_and_nothing_is_read_unsealed(setup, device, script, how, without_copy, maps=1000):
    with stack(setup, "damn", device) as net:
        net.shell(script)
        assert grown(net, lambda: net.stream("in", 1, how=how))["shadow_bytes"] < MEGABYTE / 2
        sent = grown(net, lambda: net.stream("out", 1, how=how))
        assert (sent["shadow_bytes"] < MEGABYTE / 2) == without_copy, sent

        net.shell(FIREWALL)
        net.stream("in", 1, how=how)
        states = net.shell(f"""
            export STREAM='{how}'
            stream receive {FORBIDDEN} >/dev/null 2>&1 &
            until netstat -tln 2>/dev/null | grep -q ':{FORBIDDEN} '; do sleep 0.1; done
            there stream send 10.0.0.1 {FORBIDDEN} 1 >/dev/null 2>&1 &
            until nft list ruleset | grep -q 'packets [1-9]'; do sleep 0.1; done
            netstat -tan 2>/dev/null | awk '/:{FORBIDDEN} / {{ print $6 }}'""")
        assert states.split() == ["LISTEN"]
        seen = counters(net.agent)
        assert seen["damn_maps"] > maps
        assert seen["unsealed_accesses"] == 0


@pytest.mark.parametrize(("path", "device"), [(path, NICS[number % 2]) for number, path in enumerate(PATHS)])
def test_traffic_passes_the_firewall_and_nothing_is_read_unsealed(network, path, device):
    passes_and_nothing_is_read_unsealed(network, device, *PATHS[path])


@pytest.mark.parametrize("path", MAINLINE_PATHS)
def test_the_same_through_page_pool_on_mainline(reference, path):
    """A pool maps its pages once and then recycles them, so the maps are about as many as the ring's buffers."""
    mainline = opened(reference, flavour="network", reference=linux.Reference.MAINLINE)
    passes_and_nothing_is_read_unsealed(mainline, "virtio-net", *MAINLINE_PATHS[path], maps=256)


@pytest.mark.parametrize(("which", "device"), list(zip(linux.Reference, NICS, strict=True)))
def test_an_unsealed_read_is_reported(reference, which, device):
    network = opened(reference, flavour="network", reference=which)
    with stack(network, "damn", device, append="dma_testing.no_seal=1") as net:
        assert grown(net, lambda: net.stream("in", 1))["unsealed_accesses"] == 0
        net.shell(FIREWALL)
        assert grown(net, lambda: net.stream("in", 1))["unsealed_accesses"] > 0
        net.machine.board.drain()
        [report] = net.machine.console.reports
        assert "damn_handle_fault" in report
        net.machine.console.reports.clear()


def test_mptcp_seals_what_is_peeked_at(network):
    with stack(network, "damn", "e1000e") as net:
        read, peeked = (grown(net, lambda how=how: net.stream("in", 1, how=how)) for how in ("mptcp", "mptcp peek"))
        assert "MPTcpExtMPCapableACKRX" in net.shell(
            "awk 'NR % 2 { split($0, names) } !(NR % 2) \
            { for (i = 2; i <= NF; i++) if ($i) print substr($1, 1, length($1) - 1) names[i] }' /proc/net/netstat"
        )
    assert read["sealed_bytes"] < MEGABYTE / 10
    assert peeked["sealed_bytes"] > MEGABYTE * 0.9


def test_a_packet_ring_seals_the_skb_that_it_shares(network):
    with stack(network, "damn", "e1000e") as net:
        assert net.shell("there netprobe frames peer; netprobe ring dut; killall netprobe").split() == ["1000"]
        assert counters(net.agent)["sealed_bytes"] > 900


@pytest.mark.parametrize(
    ("setting", "sender"),
    [("0x607 >/proc/sys/net/ipv4/tcp_fastopen", "open"), ("2 >/proc/sys/net/ipv4/tcp_syncookies", "answer")],
    ids=["syn", "cookie"],
)
def test_an_ipv6_listener_seals_the_packet_that_it_keeps(network, setting, sender):
    with stack(network, "damn", "e1000e") as net:
        received = net.shell(f"""
            echo {setting}
            there sh -c 'echo {setting}'
            /bin/ip address add fd00::1/64 dev dut nodad
            there /bin/ip address add fd00::2/64 dev peer nodad
            netprobe accept 7000 &
            until grep -q ':1B58 ' /proc/net/tcp6; do :; done
            there netprobe {sender} fd00::1 7000
            wait $!""")
        assert received.split() == ["1000"]
        assert counters(net.agent)["sealed_bytes"] > 900


def test_plain_text_that_waits_for_ipsec_keys_stays_private(network):
    """The policy comes once the connection stands, and then the sender gets more room for payload."""
    with stack(network, "damn", "e1000e") as net:
        net.shell("""
            echo 0 >/proc/sys/net/core/xfrm_larval_drop
            echo 4096 4194304 4194304 >/proc/sys/net/ipv4/tcp_wmem
            /bin/ip xfrm monitor >/dev/null 2>&1 &
            there nc -l -p 7000 >/dev/null 2>&1 </dev/zero &
            until there grep -q ':1B58 ' /proc/net/tcp /proc/net/tcp6; do :; done
            (until [ -e /go ]; do sleep 0.1; done; cat /dev/zero) 2>/dev/null | nc 10.0.0.2 7000 >/dev/null 2>&1 &
            until netstat -tn 2>/dev/null | grep -q ':7000 .*ESTABLISHED'; do sleep 0.1; done""")
        queued = "netstat -tn 2>/dev/null | awk '/:7000 / { print ($3 > 2000000) }'"
        script = f"/bin/ip {policy(*ENDS[0], 'out')}; touch /go; until [ $({queued}) = 1 ]; do sleep 0.1; done"
        assert grown(net, lambda: net.shell(script))["mapped_bytes"] < MEGABYTE


def test_the_firewall_scenarios_read_nothing_unsealed(dmagate, network):
    built = linux.build(flavour="network")
    parts = ["--kernel", built / "bzImage", "--kernel", built / "config"]
    ran = dmagate("run -p damn -d e1000e,virtio-net -k firewall", *parts).exits(0)
    assert set(ran.verdicts.values()) == {"blocked"}
    assert not [log for log in ran.out.glob("cells/*/console.log") if "DAMN:" in log.read_text()]


@pytest.mark.parametrize(("append", "expected"), [("", PERMITTED), ("dma_testing.no_seal=1", BANNED)])
def test_the_device_cannot_change_inspected_payload_under_an_upper_device(network, append, expected):
    """e1000e takes a VLAN tag out, so the frame lies in its buffer as it would without one."""
    guests, words = GuestCache(), {}
    try:
        guest, _ = guests.guest(equipped(network).spec("damn", "e1000e", "intel", append))
        reader, address = guest.net.reader(Reader, Flow()), frames.host(4, DUT.number, 1)
        link, deliver = reader.link, reader.link.deliver
        for kind in ("bridge", "vlan", "bond"):
            guest.agent.shell(upper(DUT.id, kind, address) + "/bin/ip link set upper arp off; sleep 1")
            link.device.forget_rings()
            tag = b"\x81\0\0\5" * (kind == "vlan")
            link.deliver = lambda frame, tag=tag: deliver(frame[:12] + tag + frame[12:])
            with reader.inspected(reader.carrying(PERMITTED)) as buffers:
                link.device.change(buffers, reader.word_offset, BANNED)
            words[kind] = reader.word()
            guest.agent.shell("/bin/ip link delete upper")
        assert bool(guest.machine.console.reports) == bool(append)
    finally:
        guests.discard()
    assert words == dict.fromkeys(words, expected)


def test_igb_survives_a_frame_that_xdp_drops_and_that_does_not_end(network):
    with attacked(equipped(network).spec("hardened", "igb", "intel")) as guest:
        listener = guest.net.datagrams(Flow())
        link = listener.link
        guest.agent.shell(f"netprobe xdp {DUT.id} native 300")
        link.await_traffic()
        dropped = listener.packet()
        link.deliver(dropped.frame)
        assert listener.arrival_if_any(dropped) is None
        with link.receiving(dropped.frame):
            link.device._flip_status(END_OF_PACKET)
        link.await_traffic()


SELFTESTS = {
    "udp": ("udpgso_bench_rx -4 -v", "udpgso_bench_tx -4 -l 1 -D 10.0.0.1 -a"),
    "udp-gro": ("udpgso_bench_rx -4 -G", "udpgso_bench_tx -4 -l 1 -D 10.0.0.1 -S 0"),
    "tcp": ("udpgso_bench_rx -4 -t", "udpgso_bench_tx -4 -l 1 -D 10.0.0.1 -t"),
    "zerocopy": ("msg_zerocopy -4 -t 3 -S 10.0.0.2 -D 10.0.0.1 -r tcp", "msg_zerocopy -4 -t 1 -D 10.0.0.1 -z tcp"),
}


def test_the_kernels_own_selftests_read_nothing_unsealed(network):
    """These can run across two NICs. Most others use only loopback or veth, and so meet no DAMN buffer."""
    folder = unpacked(origin.find("linux")) / "tools/testing/selftests/net"
    names = {command.split()[0] for pair in SELFTESTS.values() for command in pair}
    with stack(network, "damn", "virtio-net", more=[compiled(folder / f"{name}.c") for name in sorted(names)]) as net:
        for name, (receiver, sender) in SELFTESTS.items():
            script = f"""
                {receiver} >/dev/null 2>/complaints &
                sleep 0.5
                there {sender}
                if grep '^{receiver.split()[0]}: ' /complaints; then false; fi
                killall -q {receiver.split()[0]} || true
                wait $! || true"""
            seen = grown(net, lambda script=script: net.shell(script))
            assert seen["damn_maps"] > 20, name
            assert seen["unsealed_accesses"] == 0, name
