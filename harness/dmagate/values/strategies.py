"""Ways to try one value. Each may choose its next lie by what the earlier ones led to."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from random import Random

from dmagate.values import lies
from dmagate.values.branch import Value
from dmagate.values.effects import Trial

LARGEST_ID = 0xFFFF
DRAWS, MORE_DRAWS = 4, 16  # at first, and after one that has led to something new


@dataclass
class Subject:
    """One value, and its trials so far."""

    value: Value
    run: Callable[[int], Trial]
    trials: dict[int, Trial] = field(default_factory=dict)
    harmless: list[Trial] = field(default_factory=list)

    def tried(self, lie: int) -> Trial:
        if lie not in self.trials:
            self.trials[lie] = self.run(lie)
        return self.trials[lie]


Strategy = Callable[[Subject], object]


def each_of(choose: Callable[[int, int], Sequence[int]], subject: Subject) -> None:
    for lie in choose(subject.value.truth, subject.value.size):
        if not subject.tried(lie).outcome.heard:  # the bytes were no longer the device's
            return


def _bounds(subject: Subject) -> None:
    """Where the driver takes another path for an edge than for the truth's neighbour, find the value between."""
    value = subject.value
    for edge, beside in zip(lies.few(value.truth, value.size), lies.near(value.truth, value.size), strict=False):
        parting = subject.tried(edge).outcome.parting

        def is_refused(lie: int, parting: int | None = parting) -> bool:
            return subject.tried(lie).outcome.parting == parting

        if parting is not None and not is_refused(beside):
            lies.bisect(beside, edge, is_refused)


def thoroughly(subject: Subject) -> None:
    each_of(lies.few, subject)
    outcomes = [each.outcome for each in subject.trials.values()]
    if all(each.heard for each in outcomes) and any(each.ending != "alike" for each in outcomes):
        each_of(lies.edges, subject)
        _bounds(subject)


def earlier(truths: Sequence[int], subject: Subject) -> None:
    """Only an id or a count is a cause of its own for having been true. Whether an address comes again is luck."""
    for lie in truths:
        subject.trials[lie] = replace(subject.tried(lie), earlier=lie <= LARGEST_ID)


def guided(random: Random, subject: Subject) -> None:
    """A lie that leads to another path or to new code is changed further."""
    value, seen = subject.value, {(each.outcome.parting, each.outcome.fresh) for each in subject.trials.values()}
    stock, left = [value.truth], DRAWS
    for drawn in range(DRAWS + 4 * MORE_DRAWS):
        if drawn == left:
            return
        if (lie := lies.at_random(random.choice(stock), value.size, random)) != value.truth:
            outcome = subject.tried(lie).outcome
            if seen and (outcome.parting, outcome.fresh) not in seen:
                stock.append(lie)
                left = drawn + MORE_DRAWS
            seen.add((outcome.parting, outcome.fresh))
