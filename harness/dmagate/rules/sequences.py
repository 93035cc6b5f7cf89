"""Seeded sequences of life-cycle steps, and the shortest one that still breaks a rule."""

from collections import Counter
from collections.abc import Callable, Sequence
from random import Random
from typing import TypeVar

from dmagate.guest.disk import Disk
from dmagate.guest.monitor import DmaMonitor
from dmagate.machine.clock import sleeps_skipped
from dmagate.rules.life_cycle import Step
from dmagate.traffic.link import Link

T = TypeVar("T")
MOST_SHRUNK = 2  # causes; the terminal tells of no more


def drawn(steps: Sequence[T], random: Random, trial: int) -> list[T]:
    """The first trial takes each step once. Later ones take twice as many, so that a step may follow itself."""
    return random.choices(steps, k=2 * len(steps)) if trial else random.sample(steps, len(steps))


def shortest(steps: Sequence[T], fails: Callable[[Sequence[T]], bool]) -> list[T] | None:
    """Some of the steps, in their order, that fail and have none to spare. None if even all of them do not fail."""
    if fails([]):
        return []
    if not fails(kept := list(steps)):
        return None
    size = len(kept) // 2
    while size:
        before, at = len(kept), 0
        while at < len(kept):
            if (rest := kept[:at] + kept[at + size :]) and fails(rest):
                kept = rest
            else:
                at += size
        size = size // 2 or int(len(kept) < before)
    return kept


class LifeCycle:
    """Steps, each with I/O in flight."""

    def __init__(self, driver: Link | Disk, monitor: DmaMonitor | None, io: Step, steps: Sequence[Step]) -> None:
        """`io` starts I/O, and does not wait for all of it."""
        self._driver, self._monitor, self._io, self._steps = driver, monitor, io, steps
        self._began = monitor.mark() if monitor else 0

    def _take(self, steps: Sequence[Step]) -> None:
        for step in steps:
            self._io.run()
            with sleeps_skipped(self._driver.session.machine, step.sleeps):
                step.run()
                self._driver.await_restart()

    def run(self) -> int:
        """Returns how many steps it has taken."""
        self._take(self._steps)
        return len(self._steps)

    def _causes_of(self, monitor: DmaMonitor, steps: Sequence[Step]) -> Counter[str]:
        """Each unbind counts all that has ever leaked, so only what exceeds a bare one counts here."""
        mark = monitor.mark()
        self._driver.reset()
        earlier, mark = monitor.causes_since(mark, leaks_only=True), monitor.mark()
        self._take(steps)
        self._io.run()
        self._driver.reset()
        return monitor.causes_since(mark) - earlier

    def shrink(self) -> None:
        """Tell the monitor the fewest steps that lead to what it has found. The driver has been unbound since."""
        if not (monitor := self._monitor):
            return
        tried: dict[tuple[Step, ...], Counter[str]] = {}

        def causes(steps: Sequence[Step]) -> Counter[str]:
            if (key := tuple(steps)) not in tried:
                tried[key] = self._causes_of(monitor, steps)
            return tried[key]

        def shortest_for(cause: str) -> list[Step] | None:
            return shortest(self._steps, lambda steps: cause in causes(steps))

        for cause, _ in monitor.causes_since(self._began).most_common(MOST_SHRUNK):
            if steps := shortest_for(cause):
                script = f"{self._io.command} & {'; '.join(step.command for step in steps)}; sleep 0.2"
                monitor.blame(self._began, ["-c", script], only=cause)
