"""Chooses the false values for a true one. Nothing here knows which bits of it are a field."""

from collections.abc import Callable, Iterable
from random import Random

FIELDS = (8, 12, 14, 16, 24, 32)  # widths of one in the low bits, with others above it


def _other_than(truth: int, size: int, lies: Iterable[int]) -> list[int]:
    return [lie for lie in dict.fromkeys(lie % (1 << 8 * size) for lie in lies) if lie != truth]


def few(truth: int, size: int) -> list[int]:
    """The edges of its width."""
    return _other_than(truth, size, (-1, 0))


def near(truth: int, size: int) -> list[int]:
    return _other_than(truth, size, (truth + 1, truth - 1))


def edges(truth: int, size: int) -> list[int]:
    """Those of its width, and of the fields that it may have."""
    low = [(1 << bits) - 1 for bits in FIELDS if bits < 8 * size]
    high = [0xFF << bits for bits in range(8, min(8 * size, 32), 8)]
    ones = (truth | mask for mask in (*low, *high))
    zeroes = (truth & ~mask for mask in (*low[1::2], *high))
    return _other_than(truth, size, (-1, 0, *near(truth, size), *ones, *zeroes))


def at_random(truth: int, size: int, random: Random) -> int:
    """A run of its bits is flipped, set, cleared or drawn anew."""
    while True:
        first = random.randrange(8 * size)
        mask = (1 << random.choice((1, random.randint(1, 8 * size - first)))) - 1 << first
        lie = random.choice((truth ^ mask, truth | mask, truth & ~mask, truth ^ random.getrandbits(8 * size) & mask))
        if lie != truth:
            return lie


def bisect(taken: int, refused: int, is_refused: Callable[[int], bool]) -> int:
    """The last value on the way from `taken` to `refused` that is not refused. Its neighbour has been tried too."""
    while abs(refused - taken) > 1:
        low, high = sorted((taken, refused))
        wide = high > 4 * (low + 1)  # then the number of digits is sought first
        middle = 1 << ((low + 1).bit_length() + high.bit_length() - 1) // 2 if wide else (low + high) // 2
        taken, refused = (taken, middle) if is_refused(middle) else (middle, refused)
    return taken
