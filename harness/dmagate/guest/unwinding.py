"""Picks a call chain from the return addresses on a stack. Earlier calls have left some of them there."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from dmagate.guest.symbols import Symbols

LOOKAHEAD = 12  # return addresses; one frame seldom holds more stale ones
THUNKS = ("__x86_indirect", "__SCT__", "its_")
# What a link adds to a chain's score: a direct call of the function below, an indirect call, a call that jumped on.
CERTAIN, INDIRECT, JUMPED = 4, 1, -8


class Frame(NamedTuple):
    address: int
    target: int | None = None  # of the call before it, if that is direct


def unwind(symbols: Symbols, stack: Sequence[Frame], *, chained: bool = False) -> list[tuple[int, bool]]:
    """The return addresses of the live frames, each with whether it is certain. The first on the stack always is.

    If `chained`, they were found by following frame pointers, and none is stale.
    """
    frames = [frame for frame in stack if symbols.at(frame.address - 1)]
    if chained:
        return [(frame.address, True) for frame in frames]

    def link(callee: str, frame: Frame) -> int:
        target = symbols.at(frame.target) if frame.target else None
        if not target or target.label.startswith(THUNKS):
            return INDIRECT
        return CERTAIN if target.function == callee else JUMPED

    @cache
    def best(place: int) -> tuple[int, tuple[tuple[int, bool], ...]]:
        callee, choices = symbols.name(frames[place].address - 1), [(0, tuple[tuple[int, bool], ...]())]
        for above in range(place + 1, min(place + 1 + LOOKAHEAD, len(frames))):
            gain, (score, chain) = link(callee, frames[above]), best(above)
            choices.append((gain + score, ((frames[above].address, gain == CERTAIN), *chain)))
            if gain == CERTAIN:
                return choices[-1]
        return max(choices, key=lambda choice: choice[0])

    return [(frames[0].address, True), *best(0)[1]] if frames else []
