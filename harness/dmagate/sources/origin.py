"""Decides where a project's source comes from, and unpacks it."""

import os
import shutil
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from dmagate.errors import SetupError, UsageError
from dmagate.host import cache, commands, paths, progress
from dmagate.sources import debian, upstream
from dmagate.sources.changes import misfit

MARKERS = {"linux": "Kbuild", "mainline": "Kbuild", "qemu": "qemu-options.hx"}  # a file at the top of each tree


@dataclass(frozen=True)
class Source:
    project: str
    path: Path  # a tarball or a folder; never written to
    key: str
    fixes: tuple[Path, ...] = ()
    name: str = ""  # where it came from, with no path or host of the user's

    def __str__(self) -> str:
        return f"{self.name} (digest {self.key})"

    def unpack(self, into: Path) -> None:
        with progress.step(f"unpacking {self.project}"):
            if self.path.is_dir():
                ignore = shutil.ignore_patterns(".git")
                shutil.copytree(self.path, into, symlinks=True, ignore=ignore, dirs_exist_ok=True)
            else:
                commands.output(["tar", "-xf", self.path, "--strip-components=1", "--no-same-owner"], cwd=into)
            if not (into / MARKERS[self.project]).is_file():
                raise UsageError(f"{self.path} does not hold a {self.project} source tree")
            for fix in self.fixes:
                try:
                    commands.output(["patch", "-p1", "--force", "--input", fix], cwd=into)
                except SetupError as error:
                    raise misfit(fix, into, error) from error


def _folder_key(folder: Path) -> str:
    """Reading a whole kernel tree at each run would take too long, so trust sizes and times."""
    listing = ["find", ".", "-name", ".git", "-prune", "-o", "-type", "f", "-printf", r"%p %s %T@\n"]
    return cache.key(*sorted(commands.output(listing, cwd=folder).splitlines()))


def _variable(project: str) -> str:
    return f"DMAGATE_{project.upper()}_SOURCE"


def _choice(project: str) -> str:
    return os.environ.get(_variable(project)) or ("debian" if commands.system() == commands.HOME_SYSTEM else "upstream")


def is_usual(project: str) -> bool:
    """Whether its source is Debian's or the pinned release, and not one that the user has named."""
    return _choice(project) in ("debian", "upstream")


def find(project: str, *, refresh: bool = False) -> Source:
    """Follow DMAGATE_<PROJECT>_SOURCE. What was fetched once is kept until `refresh`, so builds repeat."""
    choice = _choice(project)
    if choice == "debian":
        fetch = {"linux": debian.fetch_linux, "mainline": debian.fetch_mainline, "qemu": debian.fetch_qemu}[project]
    elif choice == "upstream" or choice.startswith(("http://", "https://")):
        choice = upstream.URLS[project] if choice == "upstream" else choice
        fetch = partial(upstream.fetch, project, choice)
    else:
        path = paths.expanded(choice).absolute()
        if not path.exists():
            raise UsageError(f"{_variable(project)} names {path}, which does not exist")
        return Source(project, path, _folder_key(path) if path.is_dir() else cache.key(path), name=path.name)

    def make(folder: Path) -> None:
        with progress.step(f"fetching {project} ({choice})"):
            fetch(folder)
        (folder / "key").write_text(cache.key(folder))

    name = f"{project}-{cache.key(choice)}"
    if refresh:
        with cache.locked(stale := cache.root() / "sources" / name):
            shutil.rmtree(stale, ignore_errors=True)
    folder = cache.entry("sources", name, make)
    fixes = tuple(sorted(folder.glob("*.patch")))
    told = " ".join([choice.rpartition("/")[2], *(file.stem for file in folder.glob("*.dsc"))])
    return Source(project, folder / "source.tar.xz", (folder / "key").read_text(), fixes, told)
