"""The guest's second CPU. It is offline unless a scenario asks for it, so that stop points stay simple."""

import struct

from dmagate.errors import Missing, NotApplicable, Piece
from dmagate.guest.session import Session
from dmagate.machine.agent import Call, Sys

SECOND = "/sys/devices/system/cpu/cpu1/online"


def on_cpu(number: int) -> Call:
    """Move the agent."""
    return Call(Sys.SCHED_SETAFFINITY, 0, 8, struct.pack("<Q", 1 << number), may_fail=not number)


def sleeping(seconds: float) -> Call:
    return Call(Sys.NANOSLEEP, struct.pack("<2q", *divmod(int(seconds * 1e9), 10**9)), 0)


class Cpus:
    def __init__(self, session: Session) -> None:
        self._agent, self._kernel = session.agent, session.machine.spec.kernel
        self.count = 1

    def use_both(self) -> None:
        """If the kernel cannot, `count` stays 1."""
        if self.count == 1 and self._agent.read_file(SECOND) is not None:
            self._agent.run(on_cpu(0))
            self._agent.write_file(SECOND, "1")
            self.count = 2

    def why_one(self) -> Missing | NotApplicable:
        """What to raise if two are needed, and `count` is 1."""
        if self._kernel.lacks(["SMP"]):
            return NotApplicable("the kernel lacks CONFIG_SMP, so it never has a second CPU")
        fix = "build it with CONFIG_SMP and CONFIG_HOTPLUG_CPU, and boot it without nosmp or nr_cpus=1"
        return Missing(Piece.SECOND_CPU, f"the kernel cannot bring a second CPU online; {fix}")

    def use_one(self) -> None:
        if self.count == 2:
            self._agent.write_file(SECOND, "0")
            self.count = 1

    def sleep(self, seconds: float) -> None:
        self._agent.run(sleeping(seconds))

    def interrupt(self, number: int, sysfs: str) -> None:
        """Send a device's interrupts to one CPU. Those that follow their queue's CPU refuse, and need not move."""
        irqs = f"$(ls {sysfs}/msi_irqs 2>/dev/null || cat {sysfs}/irq)"
        self._agent.try_shell(f"for irq in {irqs}; do echo {1 << number} >/proc/irq/$irq/smp_affinity; done")
