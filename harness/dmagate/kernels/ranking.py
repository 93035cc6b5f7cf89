"""Decides which file is meant, where several of the given ones are the same module."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import IntEnum, auto
from pathlib import Path

from dmagate.errors import UsageError
from dmagate.host import cache
from dmagate.kernels import modules
from dmagate.kernels.depmod import name_of
from dmagate.kernels.parts import PartSource, of_release


class Rank(IntEnum):
    """Of a source of modules. A later one takes the place of an earlier one."""

    INITRD = auto()
    WITH_IMAGE = auto()  # the kernel's own package, root or build folder
    INSTALLED = auto()  # all that `make modules_install` leaves
    IN_TREE = auto()  # a part of that, such as Ubuntu's modules-extra
    LOOSE = auto()
    NAMED = auto()


TREES = (Rank.WITH_IMAGE, Rank.INSTALLED, Rank.IN_TREE)


@dataclass(frozen=True)
class Candidate:
    file: Path
    source: PartSource
    rank: Rank

    @property
    def folders(self) -> tuple[str, ...]:
        """Those between its source and itself."""
        return self.file.relative_to(self.source.top).parts[:-1]

    @property
    def is_update(self) -> bool:
        return "updates" in self.folders

    @property
    def precedence(self) -> tuple[Rank, bool]:
        """Within a tree, `updates` goes first, as it does for depmod."""
        return self.rank, self.is_update

    def __str__(self) -> str:
        return self.source.describe(self.file)


def _rank(source: PartSource, files: Sequence[Path], release: str) -> Rank:
    if source.initrd:
        return Rank.INITRD
    if source.path in files:
        return Rank.NAMED
    if source.images or source.ukis:
        return Rank.WITH_IMAGE
    if of_release(source.builtin_lists, release):
        return Rank.INSTALLED
    return Rank.IN_TREE if any(f"/modules/{release}/kernel/" in str(file) for file in files) else Rank.LOOSE


def _candidates(source: PartSource, release: str) -> list[Candidate]:
    if not (files := of_release(source.modules, release) or source.modules):
        return []
    rank = _rank(source, files, release)
    return [Candidate(file, source, rank) for file in files]


def holds_tree(source: PartSource, release: str) -> bool:
    """Whether it holds the kernel's own modules."""
    return any(each.rank in TREES for each in _candidates(source, release))


def _own_names(files: Sequence[Path]) -> dict[str, str]:
    """What each calls itself, by its path. One that cannot be read is refused when a guest needs it."""

    def make(folder: Path) -> None:
        names = {}
        for file in files:
            with suppress(UsageError):
                names[str(file)] = modules.info(file).name
        (folder / "names.json").write_text(json.dumps(names))

    if not files:
        return {}
    folder = cache.entry("module-names", cache.key(*map(modules.stamp, files)), make)
    found: dict[str, str] = json.loads((folder / "names.json").read_text())
    return found


def _may_be_renamed(each: Candidate) -> bool:
    """Reading all of a kernel's own modules would take long."""
    return each.rank >= Rank.LOOSE or not (each.source.initrd or each.source.builds or "kernel" in each.folders)


class Ranking:
    """The modules of a release, by their names."""

    def __init__(self, sources: Sequence[PartSource], release: str) -> None:
        found = [each for source in sources for each in _candidates(source, release)]
        self.has_tree = any(each.rank in TREES for each in found)
        names = _own_names([each.file for each in found if _may_be_renamed(each)])
        self._ranked: dict[str, list[Candidate]] = defaultdict(list)
        self._held: dict[PartSource, dict[str, Candidate]] = defaultdict(dict)
        for each in sorted(found, key=lambda each: (each.precedence, str(each.file)), reverse=True):
            name = names.get(str(each.file)) or name_of(each.file.name)
            self._ranked[name].append(each)
            self._held[each.source].setdefault(name, each)
        for source, held in self._held.items():
            modules.require_release(sample := held[min(held)].file, release, source.describe(sample))
        self._lowest = min((each.rank for each in found), default=Rank.LOOSE)
        self.files = {name: ranked[0].file for name, ranked in self._ranked.items()}
        # What the user has put beside the kernel's own modules, with the names of those that it holds
        self.added = {source: sorted(held) for source, held in self._held.items() if self._is_added(held)}
        kernels = ((name, each) for name, ranked in self._ranked.items() for each in reversed(ranked))
        self.originals = {name: each.file for name, each in kernels if each.source not in self.added}

    def _is_added(self, held: dict[str, Candidate]) -> bool:
        rank = next(iter(held.values())).rank
        if rank is Rank.IN_TREE:
            return all(self._ranked[name][-1].rank < rank for name in held)
        return rank >= Rank.LOOSE

    def _others(self, name: str) -> Iterator[Candidate]:
        first, *rest = self._ranked[name]
        return (each for each in rest if not modules.same(first.file, each.file))

    def is_users(self, name: str, *, asked_for: bool) -> bool:
        """Beside a bare image, a loose folder may hold the kernel's own helpers, which need not load."""
        first = self._ranked[name][0]
        if first.rank is self._lowest is Rank.LOOSE:
            return asked_for
        return first.source in self.added or first.is_update

    def in_use(self, source: PartSource, name: str) -> bool:
        return modules.same(self._held[source][name].file, self.files[name])

    def replacement(self, name: str) -> str:
        """Which file takes the place of which, or nothing. Raises if nothing tells."""
        first, others = self._ranked[name][0], list(self._others(name))
        if others and others[0].precedence == first.precedence:
            raise UsageError(
                f"{others[0]} and {first} are both the module {name}, and they differ. Give only the one that is meant."
            )
        return f"{first} takes the place of {' and '.join(map(str, others))}" if others else ""
