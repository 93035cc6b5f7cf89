"""Confines the devices of a confidential guest to the memory that it shares."""

import re

from dmagate.errors import Inconclusive
from dmagate.guest.session import Session
from dmagate.machine.clock import sleeps_skipped
from dmagate.machine.spec import DUT

POOL = re.compile(r"software IO TLB: mapped \[mem (0x\w+)-(0x\w+)\]")


def pool_of(session: Session) -> range:
    """The physical addresses of the bounce pool."""
    if not (found := POOL.search(session.agent.try_shell("dmesg | grep 'IO TLB'")[1])):
        raise Inconclusive("the kernel has set up no bounce pool, which a confidential guest needs (CONFIG_SWIOTLB)")
    return range(int(found[1], 16), int(found[2], 16))


def confine(session: Session) -> None:
    """For a guest with the monitor, which does not know what a built-in driver has allocated during the boot."""
    machine = session.machine
    pool = machine.bounce_pool = pool_of(session)
    driver = session.agent.try_shell(f"cd -P {DUT.sysfs}/driver && echo {DUT.pci_address} >unbind && pwd")
    machine.monitor.command("observer-share", first=pool.start, last=pool.stop - 1)
    if not driver[0]:
        with sleeps_skipped(machine):
            session.agent.shell(f"echo {DUT.pci_address} >{driver[1].strip()}/bind", machine.spec.limits.boot)
