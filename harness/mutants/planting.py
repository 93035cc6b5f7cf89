"""Turns the regressions into one patch, in which the boot argument `mutant=NAME` selects one."""

import difflib
import re
from collections.abc import Iterator, Mapping, Sequence
from enum import IntEnum, auto
from itertools import combinations
from typing import NamedTuple

from dmagate.errors import UsageError
from mutants.regressions import MUTANT, OLD, Edit, Regression

PARAMETER = "mutant"
SWITCH_FILE = "kernel/dma/testing.c"
# Each file declares it for itself, since a changed header would rebuild most of the kernel.
DECLARATION = "extern int dmagate_mutant;\n"
SWITCH = """
#include <linux/kernel.h>
#include <linux/string.h>

int dmagate_mutant __ro_after_init = -1;
EXPORT_SYMBOL_GPL(dmagate_mutant);

static int __init choose_mutant(char *name)
{{
	static const char * const names[] = {{ {names} }};

	dmagate_mutant = match_string(names, ARRAY_SIZE(names), name ?: "");
	return min(dmagate_mutant, 0);
}}
early_param("{parameter}", choose_mutant);
"""


class Rank(IntEnum):
    """The order of texts that go to one place: whole statements stay outside all that wraps the old text."""

    CLOSES = auto()
    AFTER = auto()
    BEFORE = auto()
    OPENS = auto()
    REPLACES = auto()


class Piece(NamedTuple):
    at: int
    rank: Rank
    nesting: tuple[int, int]
    text: str
    removes: int = 0


class Placed(NamedTuple):
    start: int
    end: int
    edit: Edit
    name: str
    number: int


def function_in(text: str, name: str) -> range:
    found = re.search(rf"^(?:\w[^\n;(]*[ *])?{re.escape(name)}\([^;{{]*\)\n\{{.*?^\}}", text, re.M | re.S)
    return range(*found.span()) if found else range(0)


def _place(text: str, regression: Regression, number: int) -> Iterator[Placed]:
    for edit in regression.edits:
        if (count := text.count(edit.old)) != 1:
            raise UsageError(f"{regression.name}: {regression.file} has {edit.old!r} {count} times")
        start = text.index(edit.old)
        if edit is regression.edits[0] and start not in function_in(text, regression.function):
            raise UsageError(f"{regression.name}: {edit.old!r} is not in {regression.function}")
        yield Placed(start, start + len(edit.old), edit, regression.name, number)


def _breaks(one: Placed, other: Placed) -> bool:
    """Whether `other` cannot live with the `new` of `one`."""
    if one.edit.new == OLD or other.end <= one.start or one.end <= other.start:
        return False
    around = other.start <= one.start and one.end <= other.end
    inside = one.start <= other.start and other.end <= one.end
    if OLD in one.edit.new:
        return other.edit.new != OLD and not around and not inside
    return not (around and OLD in other.edit.new)


def _pieces(placed: Placed, order: int) -> Iterator[Piece]:
    start, end, edit, _, number = placed
    before, after, new = (
        text.replace(MUTANT, f"(dmagate_mutant == {number})") for text in (edit.before, edit.after, edit.new)
    )
    if before:
        yield Piece(start, Rank.BEFORE, (0, order), f"{before}\n")
    if after:
        yield Piece(end, Rank.AFTER, (0, order), f"\n{after}")
    opening, kept, closing = new.partition(OLD)
    if kept:
        yield Piece(start, Rank.OPENS, (-end, order), opening)
        yield Piece(end, Rank.CLOSES, (-start, -order), closing)
    else:
        yield Piece(start, Rank.REPLACES, (0, order), new, end - start)


def plant(file: str, text: str, regressions: Sequence[Regression]) -> str:
    """Every edit is placed in the original text, so that none depends on another."""
    placed = [edit for n, each in enumerate(regressions) if each.file == file for edit in _place(text, each, n)]
    for one, other in combinations(placed, 2):
        if _breaks(one, other) or _breaks(other, one):
            raise UsageError(f"{one.name} and {other.name} overlap in {file}; use `before`, `after` or {OLD}")
    parts, done = [], 0
    for piece in sorted(piece for order, each in enumerate(placed) for piece in _pieces(each, order)):
        parts += [text[done : piece.at], piece.text]
        done = piece.at + piece.removes
    return "".join([*parts, text[done:]])


def files_of(regressions: Sequence[Regression]) -> list[str]:
    return sorted({SWITCH_FILE, *(each.file for each in regressions)})


def diff(file: str, old: str, new: str) -> str:
    return "".join(difflib.unified_diff(old.splitlines(True), new.splitlines(True), f"a/{file}", f"b/{file}"))


def patch(originals: Mapping[str, str], regressions: Sequence[Regression]) -> str:
    diffs = []
    for file in files_of(regressions):
        planted = DECLARATION + plant(file, originals[file], regressions)
        if file == SWITCH_FILE:
            planted += SWITCH.format(names=", ".join(f'"{each.name}"' for each in regressions), parameter=PARAMETER)
        diffs.append(diff(file, originals[file], planted))
    return "".join(diffs)
