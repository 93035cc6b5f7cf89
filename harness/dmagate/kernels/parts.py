"""Finds a kernel's parts in the files and folders that the user names."""

import os
import re
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from dmagate.architectures import ARCHITECTURES
from dmagate.builds import linux
from dmagate.errors import UsageError
from dmagate.host import cache, progress
from dmagate.kernels import archive, config, image, modules, uki

PACKAGES = (".deb", ".rpm")
PAPERWORK = (".changes", ".buildinfo")  # `make bindeb-pkg` leaves them beside its packages
PASSED_OVER = ("debug", "weak-updates", "lost+found")  # no module of this kernel's that could be loaded
SHARED_HEADERS = ("-common", "-common-rt")  # Debian's, which its other headers lead to
MAX_FOLDERS = 50_000


def _image_in(build: Path) -> Path:
    """A folder may still hold the image of an earlier build, for another architecture than its config's."""
    options = linux.options_in(build / ".config") if (build / ".config").is_file() else {}
    possible = [each for each in ARCHITECTURES.values() if each.option in options] or [*ARCHITECTURES.values()]
    if found := next(filter(Path.is_file, (build / name for each in possible for name in each.built_images)), None):
        return found
    images, names = (" or ".join(words) for words in zip(*((a.built_images[0], a.name) for a in possible), strict=True))
    raise UsageError(f"{build} has no {images}. Build the kernel for {names}, or name the folder given as O=.")


@dataclass
class Parts:
    """Each list has a link's own path, which tells what it is for."""

    images: list[Path] = field(default_factory=list)
    modules: list[Path] = field(default_factory=list)
    configs: list[Path] = field(default_factory=list)
    headers: list[Path] = field(default_factory=list)  # folders that can build a module
    builds: list[Path] = field(default_factory=list)
    ukis: list[Path] = field(default_factory=list)
    packages: list[Path] = field(default_factory=list)
    named: set[Path] = field(default_factory=set)  # by the user, and not found in a folder

    def add_build(self, folder: Path) -> None:
        self.images.append(built_image := _image_in(folder))
        self.configs += filter(Path.is_file, [folder / ".config"])
        self.headers.append(folder)
        self.builds.append(folder)
        self.named |= {built_image, folder / ".config"}
        for order in folder.glob("modules.order"):
            built = [(folder / line).with_suffix(".ko") for line in order.read_text().split()]
            self.modules += filter(Path.is_file, built)

    def add_folder(self, folder: Path, *, confined: bool = False) -> None:
        """Search an installed tree. A package's links may lead anywhere, so they are `confined` to it."""
        for path in self._files(folder, confined):
            if path.name.endswith(modules.SUFFIXES):
                self.modules.append(path)  # a dangling link too, so that it is missed
            elif not path.is_file():
                continue
            elif re.fullmatch(r"(vmlinuz|bzImage)(-.*)?", path.name):
                (self.ukis if uki.is_uki(path) else self.images).append(path)
            elif path.suffix == ".efi" and uki.is_uki(path):
                self.ukis.append(path)
            elif re.fullmatch(r"Image(-.*|\.gz)?|vmlinuz\.efi", path.name) and image.is_image(path):
                self.images.append(path)
            elif re.fullmatch(r"\.?config(-\d.*)?", path.name):
                self.configs.append(path)
            elif path.suffix in PACKAGES and path.parent == folder and not confined:
                self.packages.append(path)

    def _files(self, top: Path, confined: bool) -> Iterator[Path]:
        """Linked folders come last, so that a folder is known by its own path if it has one here."""
        waiting, seen, real_top = deque([top]), {*top.resolve().parents}, top.resolve()
        while waiting:
            if (real := (folder := waiting.popleft()).resolve()) in seen:
                continue
            seen.add(real)
            if len(seen) > MAX_FOLDERS:
                raise UsageError(f"{top} holds more than {MAX_FOLDERS} folders; name the kernel's own")
            found = {path.name: path for path in sorted(folder.iterdir())}
            if {"Makefile", "include"} <= found.keys() and ("Module.symvers" in found or "arch" in found):
                self.headers += [folder] * ("Module.symvers" in found)
                continue
            below = []
            for path in found.values():
                if confined and path.is_symlink() and not Path(os.path.realpath(path)).is_relative_to(real_top):
                    continue
                if not path.is_dir():
                    yield path
                elif path.name not in PASSED_OVER:
                    below.append(path)
            waiting.extendleft(path for path in reversed(below) if not path.is_symlink())
            waiting.extend(path for path in below if path.is_symlink())

    def add_file(self, path: Path) -> None:
        self.named.add(path)
        if path.name.endswith(modules.SUFFIXES):
            self.modules.append(path)
        elif uki.is_uki(path):
            self.ukis.append(path)
        elif image.is_image(path):
            self.images.append(path)
        elif config.is_config(path):
            self.configs.append(path)
        elif path.suffix not in PAPERWORK:
            self.packages.append(path)


def _unpack_together(packages: Sequence[Path]) -> Path:
    def make(folder: Path) -> None:
        for package in packages:
            with progress.step(f"unpacking {package.name}"):
                archive.unpack(package, folder)

    return cache.entry("packages", cache.key(*packages), make)


def gather(paths: Sequence[Path]) -> Parts:
    parts = Parts()
    for path in paths:
        if (path / "arch").is_dir() and (path / "Makefile").is_file():
            parts.named.add(path)
            if (path / "Module.symvers").is_file() and not (path / "modules.builtin").is_file():
                parts.headers.append(path)
            elif not path.name.endswith(SHARED_HEADERS):
                parts.add_build(path)
        elif path.is_dir():
            parts.add_folder(path)
        elif path.is_file():
            parts.add_file(path)
        elif path.exists():
            raise UsageError(f"{path} is neither a file nor a folder")
        else:
            raise UsageError(f"{path}{f', a link to {path.readlink()},' if path.is_symlink() else ''} does not exist")
    # Packages that merely lie in a folder count only if the kernel is nowhere else.
    if packages := [path for path in parts.packages if path in parts.named or not (parts.images or parts.ukis)]:
        parts.add_folder(_unpack_together(packages), confined=True)
    return parts


def filed_under(path: Path) -> str | None:
    """The release that a path says it is for, as /lib/modules/RELEASE and /boot/config-RELEASE do."""
    found = re.findall(r"/modules/(\d+\.\d[^/]*)(?=/)|/config-(\d[^/]*)$", str(path))
    return "".join(found[-1]) if found else None


def of_release(paths: Sequence[Path], release: str) -> list[Path]:
    """An installed system has several kernels side by side."""
    return [path for path in paths if filed_under(path) in (None, release)]
