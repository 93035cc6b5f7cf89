"""Builds the one kernel that holds every regression, in the parts that a user would give to --kernel."""

import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from dmagate.builds import linux
from dmagate.builds.tree import build_tree
from dmagate.host import cache
from dmagate.sources import origin
from dmagate.sources.changes import CHANGES
from mutants import planting
from mutants.regressions import Regression

# The audit's tests look for lines of these. Debug information for all would take a whole build.
WITH_LINES = {"net/core/Makefile": "skbuff.o", "drivers/net/ethernet/intel/e1000e/Makefile": "netdev.o"}


@dataclass(frozen=True)
class Built:
    parts: Sequence[Path]  # the image and the config
    vmlinux: Path


def originals(files: Sequence[str]) -> dict[str, str]:
    """The files as the project's patches leave them. They are cached, since other builds lock the tree."""
    source, changes = origin.find("linux"), CHANGES["linux"]

    def copy(folder: Path) -> None:
        with build_tree(source, changes) as building:
            for file in files:
                (folder / file).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(building.tree / file, folder / file)

    folder = cache.entry("mutant-originals", cache.key(source.key, changes.key, *files), copy)
    return {file: (folder / file).read_text() for file in files}


def build(regressions: Sequence[Regression], flavour: str | None = None) -> Built:
    with tempfile.TemporaryDirectory(prefix="dmagate-mutants-") as scratch:
        patch = Path(scratch, "mutants.patch")
        texts = originals([*planting.files_of(regressions), *WITH_LINES])
        lines = (planting.diff(at, texts[at], f"{texts[at]}CFLAGS_{name} += -g\n") for at, name in WITH_LINES.items())
        patch.write_text(planting.patch(texts, regressions) + "".join(lines))
        built = linux.build(patches=[patch], flavour=flavour)
    return Built([built / "bzImage", built / "config"], built / "vmlinux")
