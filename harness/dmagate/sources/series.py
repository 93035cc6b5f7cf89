"""The parts of the kernel changes that a maintainer could review by themselves."""

import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path

from dmagate.errors import SetupError, UsageError
from dmagate.sources import bugs
from dmagate.sources.changes import Changes


@dataclass(frozen=True)
class Series:
    patches: Sequence[str]  # patterns of their file names, without the number
    cover: str  # a subject, an empty line and the text
    fixes: bool = False  # it has the fix of each known bug

    def among(self, patches: Sequence[Path]) -> list[Path]:
        found = {pattern: [each for each in patches if fnmatch(each.name, f"*-{pattern}")] for pattern in self.patches}
        if unclear := [pattern for pattern, matches in found.items() if len(matches) != 1]:
            raise SetupError(f"the series names the patch {unclear[0]}, of which there is not exactly one")
        return [*sorted(matches[0] for matches in found.values()), *(bugs.fixes() if self.fixes else ())]


def of(changes: Changes) -> dict[str, Series]:
    """They are described in series.toml, beside the patches."""
    file = changes.patch_folder / "series.toml"
    tables = tomllib.loads(file.read_text()) if file.exists() else {}
    return {name: Series(**{"patches": ()} | table) for name, table in tables.items()}


def named(changes: Changes, name: str) -> Series:
    if name not in (known := of(changes)):
        raise UsageError(f"--series: '{name}' is not one of this project's ({', '.join(known) or 'it has none'})")
    return known[name]
