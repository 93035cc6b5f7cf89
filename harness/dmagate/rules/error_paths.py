"""Takes a driver down its error paths: each map and allocation that a step reaches fails in turn."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from dmagate.errors import Inconclusive
from dmagate.guest.cpus import sleeping
from dmagate.guest.driver import Driver
from dmagate.guest.monitor import DmaMonitor
from dmagate.kernels import own
from dmagate.machine.agent import Call, Sys
from dmagate.machine.clock import sleeps_skipped
from dmagate.rules import life_cycle
from dmagate.rules.life_cycle import Step
from dmagate.traffic.link import Link

BACKGROUND = 0.05  # seconds for what a driver leaves to a worker, such as finding its disks
PROBE_SLEEPS = 10 * 10**9  # nanoseconds; libata waits for seconds before it tries a failed command again
# A driver's error paths differ only by whether it has the defences. Under other built-in protections the first trial
# takes only the I/O, whose failures the DMA layer handles in a way of its own under each.
THOROUGH = ("strict", "hardened")
# By driver: the stages that stock Linux does not survive a failure in. A crash is no cause that a waiver could accept.
FATAL = {
    "virtio_pci": {"resume"},  # each virtio driver's remove undoes again what its failed restore has undone
    "igb": {"resume"},  # the next close frees an interrupt twice
    "vmxnet3": {"resize", "resume"},  # likewise
    "xhci_pci": {"resume", "probe"},  # its cleaning up follows a null pointer
}
FATAL_BEFORE_6_2 = {"nvme": {"resume", "probe"}}  # a failed reset unbinds the driver in the background


def _nothing() -> None:
    pass


@dataclass(frozen=True)
class Stage:
    """A step that may fail in any way, and what makes it ready to be taken again."""

    name: str
    step: Step
    before_all: Callable[[], object] = _nothing
    after_each: Callable[[], object] = _nothing


def _tell(driver: Driver, *actions: str) -> None:
    agent, address = driver.session.agent, driver.slot.pci_address
    for action in actions:
        fd = agent.call(Sys.OPEN, f"{driver.folder}/{action}", os.O_WRONLY)
        calls = [Call(Sys.WRITE, fd, address, len(address), may_fail=True), Call(Sys.CLOSE, fd)]
        agent.run(*calls, *[sleeping(BACKGROUND)] * (action == "bind"), limit=driver.session.machine.spec.limits.boot)


def _probe(driver: Driver) -> Stage:
    command = f"cd {driver.folder}; echo $PCI >unbind; echo $PCI >bind; sleep {BACKGROUND}"
    step = Step(command, partial(_tell, driver, "bind", "unbind"), PROBE_SLEEPS)
    return Stage("probe", step, before_all=driver.unbind)


def _rebind(driver: Driver) -> None:
    driver.unbind()
    driver.attach()


def _resume(driver: Driver) -> Iterator[Stage]:
    def suspend() -> None:
        life_cycle.try_step(driver, life_cycle.SUSPEND)
        driver.session.agent.run(sleeping(BACKGROUND))

    if life_cycle.can_suspend(driver):
        yield Stage("resume", Step(life_cycle.SUSPEND, suspend), after_each=partial(_rebind, driver))


def of_link(link: Link, io: Step) -> Iterator[Stage]:
    yield Stage("I/O", io)
    yield Stage("open", Step(life_cycle.BOUNCE, partial(life_cycle.try_step, link, life_cycle.BOUNCE)))
    if resizing := life_cycle.resizing(link):
        yield Stage("resize", resizing)
    yield from _resume(link)
    yield _probe(link)


def of_disk(disk: Driver, io: Step) -> Iterator[Stage]:
    yield Stage("I/O", io)
    yield from _resume(disk)
    yield _probe(disk)


def _in_turn(driver: Driver, monitor: DmaMonitor, stage: Stage, trial: int) -> int:
    machine = driver.session.machine
    mark, before = monitor.mark(), len(monitor.failed)
    with sleeps_skipped(machine):
        stage.before_all()
    try:
        for failing in monitor.failing_in_turn(trial):
            with failing, sleeps_skipped(machine, stage.step.sleeps):
                stage.step.run()
            with sleeps_skipped(machine):
                stage.after_each()
        with sleeps_skipped(machine):
            if driver.session.exists(f"{driver.sysfs}/driver"):
                driver.unbind()
        driver.bind()
    except Inconclusive as error:
        if monitor.failed[before:]:
            error.args = (f"in {stage.name}, after a call from {monitor.failed[-1]} was made to fail: {error}",)
        raise
    finally:
        with suppress(Inconclusive):  # QEMU has ended with its guest
            monitor.blame(mark, ["--fail-maps", "-c", stage.step.command])
    return len(monitor.failed) - before


def take(driver: Driver, monitor: DmaMonitor, stages: Sequence[Stage], trial: int) -> int:
    """Returns how many calls failed. Each stage ends with an unbind, at which the monitor sees what has leaked."""
    spec = driver.session.machine.spec
    if spec.protection.name not in THOROUGH and not spec.protection.defined_at:
        stages, trial = (stages, trial - 1) if trial else (stages[:1], 0)
    known = FATAL | (FATAL_BEFORE_6_2 if spec.kernel.older_than(6, 2) else {})
    fatal = {name for module in driver.table.modules for name in known.get(own.name_of(module), ())}
    return sum(_in_turn(driver, monitor, stage, trial) for stage in stages if stage.name not in fatal)
