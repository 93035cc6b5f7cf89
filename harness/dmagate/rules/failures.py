"""Takes a driver down its error paths: each map and allocation that a step reaches fails in turn."""

from itertools import cycle

from dmagate.architectures.pages import page_size
from dmagate.devices.span import Span
from dmagate.errors import Inconclusive, Missing, Piece
from dmagate.guest.cpus import sleeping
from dmagate.guest.driver import Driver
from dmagate.guest.monitor import DmaMonitor
from dmagate.machine.agent import Call
from dmagate.machine.clock import sleeps_skipped
from dmagate.rules.life_cycle import RINGS, Step, resize
from dmagate.traffic.link import BURST, Link

DEPTH = 2  # a loop's second call has the first to undo
PIECES, PIECE_SIZE = 3, 512


def _in_turn(monitor: DmaMonitor | None, step: Step, recover: Step = lambda: None) -> int:
    """Returns how many calls failed."""
    if not monitor:
        raise Missing(Piece.OPTION, "the monitor makes maps fail; build the kernel with CONFIG_KALLSYMS")
    turns = 0
    for failing in monitor.failing_in_turn(DEPTH):
        with failing:
            step()
        recover()
        turns += 1
    return turns - 1


def in_io(monitor: DmaMonitor | None, driver: Driver, arena: Span) -> int:
    """Nothing waits for a packet, since a driver may send none after a failure."""
    pieces = [arena.at(2 * number * page_size(), PIECE_SIZE) for number in range(1, PIECES + 1)]

    def move() -> None:
        if isinstance(driver, Link):
            driver.deliver(*[driver.path(4).ignored().ljust(1000, b"\0")] * BURST)
            calls = [*driver.moving(pieces, write=False)[:2] * DEPTH, sleeping(0.005)]
        else:
            shapes = [(some, write) for some in (pieces[:1], pieces) for write in (False, True)]
            calls = [call for some, write in shapes for call in driver.moving(some, write=write)]
        tolerated = (Call(each.number, *each.arguments, may_fail=True) for each in calls)
        driver.session.agent.run(*tolerated, limit=driver.session.machine.spec.limits.boot)

    if not (failed := _in_turn(monitor, move)):
        raise Inconclusive("the I/O made no map that could fail")
    return failed


def in_set_up(monitor: DmaMonitor | None, driver: Driver) -> int:
    """In a resize, in the probe, and as the link comes up. The driver is then bound anew."""
    session, address, failed = driver.session, driver.slot.pci_address, 0

    def shell(script: str) -> Step:
        return lambda: session.agent.try_shell(script, session.machine.spec.limits.boot)

    up = ""
    with sleeps_skipped(session.machine):
        if isinstance(driver, Link):
            up = f"for each in {driver.sysfs}/net/* {driver.sysfs}/virtio*/net/*; do"
            up += " [ -e $each ] && ip link set ${each##*/} up; done"
            sizes = cycle(RINGS)
            failed += _in_turn(monitor, lambda: resize(driver, next(sizes)), shell(up))
        driver.unbind()
        bind, unbind = (f"echo -n {address} >{driver.folder}/{action}" for action in ("bind", "unbind"))
        failed += _in_turn(monitor, shell(f"{bind}; {up}"), shell(unbind))
    driver.bind()
    return failed
