"""Works out which modules a module needs, from the tables that depmod writes.

modprobe is not asked, since it always obeys the options and the blacklist in the host's /proc/cmdline.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path

TABLES = ("modules.dep", "modules.softdep", "modules.alias")


def name_of(module: str) -> str:
    """As the kernel spells it. `module` is a name, or a file on the host or in the guest."""
    return module.rpartition("/")[2].partition(".ko")[0].rpartition(".")[2].replace("-", "_")


class Dependencies:
    def __init__(self, *folders: Path) -> None:
        """A module that is in several needs what the last one says."""
        hard, soft, aliases = (
            [line.split() for folder in folders for line in (folder / name).read_text().splitlines()] for name in TABLES
        )
        self._hard = {name_of(module): [*map(name_of, reversed(needs))] for module, *needs in hard}
        self._soft: dict[tuple[str, str], list[str]] = defaultdict(list)
        for _, module, *words in (line for line in soft if line[:1] == ["softdep"]):
            when = ""
            for word in words:
                if word in ("pre:", "post:"):
                    when = word
                else:
                    self._soft[name_of(module), when].append(word)
        # By what precedes the first wildcard, since a distribution has tens of thousands.
        self._aliases: dict[str, list[tuple[str, str]]] = defaultdict(list)
        for line in (line for line in aliases if line[:1] == ["alias"]):
            pattern = re.sub(r"-(?![^\[]*\])", "_", line[1])
            self._aliases[re.split(r"[*?\[]", pattern)[0]].append((pattern, line[-1]))

    def _meant_by(self, word: str) -> list[str]:
        if (word := word.replace("-", "_")) in self._hard:
            return [word]
        near = (pair for end in range(len(word) + 1) for pair in self._aliases.get(word[:end], ()))
        return [module for pattern, module in near if fnmatchcase(word, pattern)]

    def _walk(self, word: str, seen: set[str]) -> Iterator[str]:
        for name in self._meant_by(word):
            if name not in seen:
                seen.add(name)
                for before in (*self._hard[name], *self._soft.get((name, "pre:"), ())):
                    yield from self._walk(before, seen)
                yield name
                for after in self._soft.get((name, "post:"), ()):
                    yield from self._walk(after, seen)

    def load_order(self, word: str) -> list[str]:
        """For a module's name or alias. It is empty if the module is built in or absent."""
        return list(self._walk(word, set()))
