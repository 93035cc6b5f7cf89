"""The lasting folder in which a project is built, so that builds are incremental and can resume."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from dmagate.errors import SetupError
from dmagate.host import cache, commands, paths
from dmagate.sources.changes import Changes
from dmagate.sources.origin import Source


def compiler() -> str:
    """ccache fails without a home folder."""
    usable = os.access(home := paths.expanded("~"), os.W_OK) or (home.is_absolute() and os.environ.get("CCACHE_DIR"))
    return "ccache gcc" if usable and shutil.which("ccache") else "gcc"


def environment(base: Path) -> dict[str, str]:
    """The caller's environment, less what an outer make or kernel build would leak into ours."""
    leaks = (
        "MAKE",
        "MFLAGS",
        "KBUILD_",
        "KCONFIG_",
        "ARCH",
        "CROSS_COMPILE",
        "LLVM",
        "LOCALVERSION",
        "GIT_",
        "CCACHE_NODEPEND",
    )
    kept = {name: value for name, value in os.environ.items() if not name.startswith(leaks)}
    # Outside depend mode, ccache preprocesses each new file twice, and a first build takes a third longer.
    return kept | {"PATH": commands.search_path(), "CCACHE_BASEDIR": str(base), "CCACHE_DEPEND": "1"}


@dataclass(frozen=True)
class BuildTree:
    tree: Path
    objects: Path

    def run(self, title: str, command: commands.Command) -> None:
        log = self.objects.with_suffix(".log")
        commands.logged(title, command, cwd=self.objects, log=log, env=environment(self.tree.parent))


def unpacked(source: Source) -> Path:
    """The tree, with whatever changes its last build laid over it."""
    return cache.entry(f"work/{source.project}-{source.key}", "tree", source.unpack)


@contextmanager
def build_tree(source: Source, changes: Changes, flavour: str = "objects") -> Iterator[BuildTree]:
    if set(str(cache.root())) & set(" \t\n:$#'\""):
        raise SetupError(f"make cannot build under {cache.root()}. Set DMAGATE_CACHE to a plainer path.")
    folder = cache.root() / "work" / f"{source.project}-{source.key}"
    with cache.locked(folder):
        tree = unpacked(source)
        changes.apply(tree, folder / "originals")
        (folder / flavour).mkdir(exist_ok=True)
        yield BuildTree(tree, folder / flavour)
