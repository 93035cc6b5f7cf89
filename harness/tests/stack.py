"""A guest with two CPUs and two NUMA nodes, whose two NICs are wired to each other."""

from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from dmagate.builds import initramfs, linux, programs
from dmagate.cell.guests import GuestCache
from dmagate.host import cache, commands
from dmagate.kernels import kernel
from dmagate.machine.spec import DUT, PEER, Limits

PROGRAMS = ("stream.c", "netprobe.c")
NUMA = ["-smp", "2,sockets=2", "-m", "1024"]
for node in (0, 1):
    NUMA += ["-object", f"memory-backend-ram,id=m{node},size=512M", "-numa", f"node,memdev=m{node},cpus={node}"]

# The peer NIC lives in a network namespace of its own, which `there` enters. As a function in the background, it would
# keep the script's output open, and so the script would never end.
SHELL = f"""
alias there='nsenter -n -t $(cat /there)'
name_of() {{ basename $(ls -d /sys/bus/pci/devices/$1/net/* /sys/bus/pci/devices/$1/virtio*/net/* 2>/dev/null); }}
up() {{ ip link set $(name_of {DUT.pci_address}) name dut mtu $1 up; ip address add 10.0.0.1/24 dev dut; }}
"""


def counters(agent, slot=DUT):
    agent.shell("[ -d /sys/kernel/debug/dma_arena ] || mount -t debugfs none /sys/kernel/debug")
    lines = agent.read_file(f"/sys/kernel/debug/dma_arena/{slot.pci_address}").splitlines()
    return {name: int(value) for name, value in map(str.split, lines)}


@contextmanager
def booted(spec):
    """The kernel must end without a bug report."""
    guests = GuestCache()
    try:
        machine = guests.boot(replace(spec, limits=Limits(600, 240)))
        yield machine
    finally:
        guests.look()
        print(guests.console[-6000:], *guests.last_words[-3:], sep="\n")  # QEMU's own come last
        guests.discard()
    assert machine.console.reports == []


class Stack:
    def __init__(self, machine, mtu):
        self.machine, self.agent, self.mtu, self._port = machine, machine.agent, mtu, 5000
        self.shell(f"""
            unshare -n sleep 1000000 >/dev/null 2>&1 &
            echo $! >/there
            until [ $(readlink /proc/$!/ns/net) != $(readlink /proc/1/ns/net) ]; do :; done
            ip link set $(name_of {PEER.pci_address}) name peer mtu {mtu}
            ip link set peer netns $!
            there ip address add 10.0.0.2/24 dev peer
            there ip link set peer up
            up {mtu}""")

    def shell(self, script, limit=None):
        return self.agent.shell(SHELL + script, limit)

    def port(self):
        self._port += 1
        return self._port

    def stream(self, way, megabytes, meanwhile="", how=""):
        """Send TCP to (`in`) or from (`out`) the device under test, and repeat `meanwhile` until it is done.

        `how` has words for stream.c's $STREAM.
        """
        port = self.port()
        sender, receiver, to = ("there", "", "10.0.0.1") if way == "in" else ("", "there", "10.0.0.2")
        script = f"""
            : >/received
            export STREAM='{how}'
            {receiver} stream receive {port} >/received 2>&1 &
            receiver=$!
            {sender} stream send {to} {port} {megabytes} >/sent 2>&1 &
            {f"until [ -s /received ]; do {meanwhile}; done" if meanwhile else ""}
            wait $! $receiver || true
            cat /sent /received"""
        sent, received = self.shell(script, self.machine.spec.limits.step + 2 * megabytes).splitlines()
        assert sent.startswith(f"{megabytes << 20} "), (sent, received)
        assert received == sent, (sent, received)


def compiled(source, *flags):
    """A program for the guest, from a C file."""
    build = ["gcc", "-O2", *flags, "-o", source.stem, source]
    return cache.entry("test-programs", cache.key(source), lambda to: commands.output(build, cwd=to)) / source.stem


def equipped(setup, *more):
    """With the tests' own programs, ethtool, and iproute2 as /bin/ip."""
    ours = [compiled(Path(__file__).with_name(name), "-Wall", "-Wextra", "-Werror") for name in PROGRAMS]
    files = setup.kernel.guest_files | programs.files_of(["ethtool", "ip"])
    return replace(setup, initramfs=initramfs.build(files, [*ours, *more]))


def opened(setup, **which):
    """The reference's QEMU, with another build of the kernel."""
    built = kernel.from_build(linux.build(**which))
    return replace(setup, kernel=built, initramfs=initramfs.build(built.guest_files))


@contextmanager
def attacked(spec):
    """A guest as a scenario gets it. The kernel must end without a bug report."""
    guests = GuestCache()
    try:
        guest, _ = guests.guest(spec)
        yield guest
        assert guest.machine.console.reports == []
    finally:
        guests.discard()


@contextmanager
def stack(setup, protection, device, mtu=1500, append="", properties="", more=()):
    spec = equipped(setup, *more).spec(protection, device, "intel", append)
    spec = replace(
        spec,
        device=spec.device.model_copy(update={"qemu": (*spec.device.qemu[:-1], spec.device.qemu[-1] + properties)}),
        looped=True,
        qemu_arguments=tuple(NUMA),
    )
    with booted(spec) as machine:
        yield Stack(machine, mtu)


def survives_disturbances(net, megabytes):
    for way in ("in", "out"):
        net.stream(way, megabytes, "ip link set dut down; ip link set dut up; sleep 3")
        net.stream(way, megabytes, "for size in 64 256; do ethtool -G dut rx $size tx $size; sleep 2; done")
        pressure = "dd if=/dev/zero of=/dev/null bs=700M count=1 2>/dev/null; echo 2 >/proc/sys/vm/drop_caches"
        net.stream(way, megabytes, f"{pressure}; sleep 1")


def survives_fragmentation_and_unplugging(net, megabytes):
    second = "/sys/devices/system/cpu/cpu1/online"
    shrink = "echo 2 >/proc/sys/vm/drop_caches"
    for way in ("in", "out"):
        net.stream(way, megabytes, f"echo 0 >{second}; {shrink}; sleep 1; echo 1 >{second}; sleep 1")
    # The ring is filled anew once no large block is left.
    net.shell(f"ip link set dut down; {shrink}; sleep 1; {shrink}; netprobe fragment; ip link set dut up")
    for way in ("in", "out"):
        net.stream(way, megabytes, f"{shrink}; sleep 1")
    net.shell("killall netprobe")


def bounds_what_silent_peers_pin(setup, device):
    """Four peers take nothing, and each sender has room for twice the limit."""
    limit = 2 << 20
    with stack(setup, "damn", device, append=f"iommu.damn_send_limit_mb={limit >> 20}") as net:
        net.stream("in", 2)
        before = counters(net.agent)["mapped_bytes"]
        net.shell(f"""
            echo 4096 {2 * limit} {2 * limit} >/proc/sys/net/ipv4/tcp_wmem
            for port in 6001 6002 6003 6004; do
                there stream receive $port /never >/dev/null 2>&1 &
                stream send 10.0.0.2 $port 100 >/dev/null 2>&1 &
            done
            until [ $(netstat -tn 2>/dev/null | awk '$3 > {limit}' | grep -c ':600[1-4] ') = 4 ]; do sleep 0.1; done""")
        # Past the limit, the little that the peers' windows take goes through shadow buffers.
        assert limit <= counters(net.agent)["mapped_bytes"] - before <= limit + (1 << 20)
        net.stream("in", 2)
        net.stream("out", 2)


def survives_unbinding_with_data_queued(net):
    port = net.port()
    received = net.shell(f"""
        stream receive {port} /go >/received 2>&1 &
        receiver=$!
        there stream send 10.0.0.1 {port} 100 >/dev/null 2>&1 &
        until [ "$(netstat -tn 2>/dev/null | awk '/:{port} / {{ print ($2 > 30000) }}')" = 1 ]; do sleep 0.1; done
        driver=$(readlink -f /sys/bus/pci/devices/{DUT.pci_address}/driver)
        echo {DUT.pci_address} >$driver/unbind
        [ ! -e /sys/bus/pci/devices/{DUT.pci_address}/dma_protection ]
        echo 2 >/proc/sys/vm/drop_caches
        touch /go
        wait $receiver
        killall stream
        echo {DUT.pci_address} >$driver/bind
        up {net.mtu}
        cat /received""")
    assert int(received.split()[0]) > 30000
    net.stream("in", 4)
