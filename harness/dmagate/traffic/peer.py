"""The other end of the wire, for a user's command.

It is the guest's second NIC, in a network namespace, with the two NICs wired to each other. A kernel that cannot do
that gets the harness, which answers pings and nothing else. The scripts say /bin/ip, since to busybox's shell
`ip` is its own.
"""

import shlex

from dmagate.errors import Inconclusive
from dmagate.guest.loading import bound_driver
from dmagate.guest.session import Session
from dmagate.machine.clock import sleeps_skipped
from dmagate.machine.spec import DUT, PEER, Slot, Spec
from dmagate.traffic import frames

FAMILIES: tuple[frames.Family, ...] = (4, 6)
# Neither end says anything unasked, or any command would seem to make the device work.
QUIET = """
    if cd /proc/sys/net/ipv6/conf/{name} 2>/dev/null; then
        for each in addr_gen_mode mldv2_unsolicited_report_interval keep_addr_on_down; do echo 1 >$each; done
        for each in router_solicitations accept_dad; do echo 0 >$each; done
        echo address add {v6}/64 dev {name} nodad
    fi"""


def can_loop(spec: Spec) -> bool:
    options, peer = spec.kernel.options or {}, spec.peer
    driven = all(options.get(name) == "y" for name in peer.options) or spec.kernel.module_files(peer.modules[-1:])
    return spec.device.kind == "network" and "NET_NS" in options and bool(driven)


def _address(family: frames.Family, slot: Slot) -> str:
    return frames.host(family, DUT.number, slot.number)


def _bringing_up(slot: Slot, settings: str = "") -> str:
    """A script. Each start of `ip` is slow under emulation, so one gets several commands."""
    return f"""{{
        {QUIET.format(name=slot.id, v6=_address(6, slot))}
        echo address add {_address(4, slot)}/24 dev {slot.id}
        echo link set lo up
        echo link set {slot.id} {settings} up
    }} | /bin/ip -batch -"""


def _renaming(slot: Slot, settings: str = "") -> str:
    return f"""
        for found in {slot.sysfs}/net/* {slot.sysfs}/virtio*/net/*; do [ -e $found ] && break; done
        /bin/ip link set ${{found##*/}} {settings} name {slot.id}"""


def connect(session: Session) -> dict[str, str]:
    """Bring both ends up. Returns the command's variables, with those that the kernel's selftests read."""
    agent, spec = session.agent, session.machine.spec
    families = FAMILIES if session.exists("/proc/net/if_inet6") else FAMILIES[:1]
    variables = {"DEVICE": DUT.id, "PEER": _address(4, PEER), "NETIF": DUT.id}
    for family in families:
        variables |= {f"LOCAL_V{family}": _address(family, DUT), f"REMOTE_V{family}": _address(family, PEER)}
    if spec.looped:
        bound_driver(session, PEER, spec.peer)
        agent.shell(f"""
            mkdir -p /run /var
            ln -s /run /var/run
            /bin/ip netns add {PEER.id}
            {_renaming(PEER, f"netns {PEER.id}")}
            /bin/ip netns exec {PEER.id} sh -ec {shlex.quote(_bringing_up(PEER))}""")
        variables |= {"REMOTE_TYPE": "netns", "REMOTE_ARGS": PEER.id}
    else:
        session.machine.wires[DUT.id].answer = frames.pong
    with sleeps_skipped(session.machine):
        agent.shell(f"{_renaming(DUT)}\n{_bringing_up(DUT, '' if spec.looped else 'arp off')}")
        tries = max(int(spec.limits.step), 10)
        pinging = f"for try in $(seq {tries}); do ping -c1 -W1 {variables['PEER']} && exit; done; exit 1"
        if agent.try_shell(pinging, spec.limits.boot + tries)[0]:
            raise Inconclusive(f"no traffic passes through {spec.device.name}")
    if spec.looped:  # or each end would soon ask whether the other is still there
        agent.shell(f"/bin/ip neighbour flush dev {DUT.id}; /bin/ip -n {PEER.id} neighbour flush dev {PEER.id}")
    return variables
