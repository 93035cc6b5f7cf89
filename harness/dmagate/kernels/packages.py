"""Unpacks packages into one tree, as installing them would, and keeps track of what each brought."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from dmagate.host import cache, progress
from dmagate.kernels import archive


@dataclass(frozen=True)
class Unpacked:
    root: Path
    owners: dict[str, int]  # the number of the last package that holds each path

    def covered(self, number: int) -> Path:
        """The folder, if there is one, with those of a package's files that a later package also holds."""
        return self.root.with_name(str(number))

    def owner(self, file: Path) -> int:
        def through_links() -> int:
            return self.owners.get(str(file.parent.resolve().relative_to(self.root.resolve()) / file.name), 0)

        name = str(file).removeprefix(f"{self.root}/")
        return self.owners[name] if name in self.owners else through_links()


def unpack_together(packages: Sequence[Path]) -> Unpacked:
    """Headers lead to files of other packages, so they need one tree."""

    def make(folder: Path) -> None:
        tree = Unpacked(folder / "root", {})
        tree.root.mkdir()

        def claim(number: int, entry: str) -> None:
            name = os.path.normpath(entry)
            if (earlier := tree.owners.get(name, number)) != number and not (tree.root / name).is_symlink():
                (aside := tree.covered(earlier) / name).parent.mkdir(parents=True, exist_ok=True)
                (tree.root / name).rename(aside)
            tree.owners[name] = number

        for number, package in enumerate(packages):
            with progress.step(f"unpacking {package.name}"):
                archive.unpack(package, tree.root, partial(claim, number))
        (folder / "owners.json").write_text(json.dumps(tree.owners))

    folder = cache.entry("packages", cache.key("owners", *packages), make)
    return Unpacked(folder / "root", json.loads((folder / "owners.json").read_text()))
