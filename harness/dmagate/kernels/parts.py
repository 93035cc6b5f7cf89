"""Finds a kernel's parts in the files and folders that the user names."""

import os
import re
from collections import deque
from collections.abc import Callable, Iterator, Sequence, Set
from dataclasses import dataclass, field
from pathlib import Path

from dmagate.architectures import ARCHITECTURES
from dmagate.builds import linux
from dmagate.errors import UsageError
from dmagate.kernels import config, image, modules, uki
from dmagate.kernels.packages import unpack_together

# Not any tarball, since that of the kernel's source often lies in the same folder
PACKAGE = re.compile(r".*\.(deb|rpm|apk|xbps|txz|pkg\.tar(\.(zst|xz|gz|bz2|lz4))?)")
PAPERWORK = (".changes", ".buildinfo", ".sig")  # `make bindeb-pkg` and pacman leave them beside packages
PASSED_OVER = ("debug", "weak-updates", "lost+found")  # no module of this kernel's that could be loaded
SHARED_HEADERS = ("-common", "-common-rt")  # Debian's, which its other headers lead to
# The paths of what headers need from other packages
FOR_HEADERS = re.compile(r"(^|/)(linux-kbuild-|src/linux-\d|linux-headers-)")
# Those of the other packages that a kernel's build leaves: its debug information, and the headers for user space
BY_PRODUCTS = re.compile(r"usr/(lib/debug|include/linux)/")
BUILTIN_LIST = "modules.builtin"
MODULE_LIST = "modules.order"  # of the whole build, whichever package it comes in
MAX_FOLDERS = 50_000


def _image_in(build: Path) -> Path:
    """A folder may still hold the image of an earlier build, for another architecture than its config's."""
    options = linux.options_in(build / ".config") if (build / ".config").is_file() else {}
    possible = [each for each in ARCHITECTURES.values() if each.option in options] or [*ARCHITECTURES.values()]
    if found := next(filter(Path.is_file, (build / name for each in possible for name in each.built_images)), None):
        return found
    images, names = (" or ".join(words) for words in zip(*((a.built_images[0], a.name) for a in possible), strict=True))
    raise UsageError(f"{build} has no {images}. Build the kernel for {names}, or name the folder given as O=.")


def is_source_or_build(folder: Path) -> bool:
    """Or headers, which are a part of either."""
    return (folder / "arch").is_dir() and (folder / "Makefile").is_file()


def _is_kernel_tree(folder: Path, names: Set[str]) -> bool:
    """The folder of an out-of-tree driver may also have a Makefile, a Module.symvers and an `include`."""
    configured = "Module.symvers" in names and any((folder / "include" / n).is_dir() for n in ("config", "generated"))
    return {"Makefile", "include"} <= names and ("arch" in names or configured)


@dataclass(eq=False)
class PartSource:
    """What one file, folder or package holds. Each list has a link's own path, which tells what it is for."""

    path: Path
    argument: Path  # what the user wrote: `path`, or the folder in which that package lies
    top: Path  # the folder that its files lie under
    images: list[Path] = field(default_factory=list)
    modules: list[Path] = field(default_factory=list)
    configs: list[Path] = field(default_factory=list)
    headers: list[Path] = field(default_factory=list)  # their folders
    builds: list[Path] = field(default_factory=list)
    ukis: list[Path] = field(default_factory=list)
    builtin_lists: list[Path] = field(default_factory=list)
    module_lists: list[Path] = field(default_factory=list)
    packages: list[Path] = field(default_factory=list)
    named: set[Path] = field(default_factory=set)  # by the user, and not found in a folder
    unpacked: bool = False
    initrd: bool = False
    for_headers: bool = False
    by_product: bool = False

    def describe(self, file: Path) -> str:
        """In the user's terms, and not the cache's."""
        return f"{self.path}'s {file.name}" if self.unpacked else str(file)

    def add_build(self, folder: Path) -> None:
        self.images.append(built_image := _image_in(folder))
        self.configs += filter(Path.is_file, [folder / ".config"])
        self.builtin_lists += filter(Path.is_file, [folder / BUILTIN_LIST])
        self.headers.append(folder)
        self.builds.append(folder)
        self.named |= {built_image, folder / ".config"}
        for order in folder.glob(MODULE_LIST):
            built = [(folder / line).with_suffix(".ko") for line in order.read_text().split()]
            self.modules += filter(Path.is_file, built)

    def add_found(self, path: Path) -> None:
        """`path` is a result of `_search`."""
        if path.is_dir():
            self.headers.append(path)
        elif path.name.endswith(modules.SUFFIXES):
            self.modules.append(path)  # a dangling link too, so that it is missed
        elif not path.is_file():
            return
        elif re.fullmatch(r"(vmlinuz|bzImage)(-.*)?", path.name):
            (self.ukis if uki.is_uki(path) else self.images).append(path)
        elif path.suffix == ".efi" and uki.is_uki(path):
            self.ukis.append(path)
        elif re.fullmatch(r"Image(-.*|\.gz)?|vmlinuz\.efi", path.name) and image.is_image(path):
            self.images.append(path)
        elif re.fullmatch(r"\.?config(-\d.*)?", path.name):
            self.configs.append(path)
        elif path.name == BUILTIN_LIST:
            self.builtin_lists.append(path)
        elif path.name == MODULE_LIST and filed_under(path):
            self.module_lists.append(path)
        elif PACKAGE.fullmatch(path.name) and path.parent == self.path:
            self.packages.append(path)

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
        elif path.suffix in PAPERWORK:
            self.by_product = True
        else:
            self.packages.append(path)


@dataclass(frozen=True)
class Parts:
    sources: list[PartSource]

    def every(self, kind: Callable[[PartSource], Sequence[Path]]) -> list[Path]:
        return [path for source in self.sources for path in kind(source)]

    @property
    def headers(self) -> list[Path]:
        return self.every(lambda source: source.headers)

    @property
    def builds(self) -> list[Path]:
        return self.every(lambda source: source.builds)

    @property
    def ukis(self) -> list[Path]:
        return self.every(lambda source: source.ukis)

    @property
    def bootable(self) -> list[Path]:
        return [*self.every(lambda source: source.images), *self.ukis]

    @property
    def named(self) -> set[Path]:
        return {path for source in self.sources for path in source.named}


def _search(top: Path, *, confined: bool = False) -> Iterator[Path]:
    """The files of an installed tree, and its folders of headers. A package's links are `confined` to it.

    Linked folders come last, so that a folder is known by its own path if it has one here.
    """
    waiting, seen, real_top = deque([top]), {*top.resolve().parents}, top.resolve()
    while waiting:
        if (real := (folder := waiting.popleft()).resolve()) in seen:
            continue
        seen.add(real)
        if len(seen) > MAX_FOLDERS:
            raise UsageError(f"{top} holds more than {MAX_FOLDERS} folders; name the kernel's own")
        found = {path.name: path for path in sorted(folder.iterdir())}
        if _is_kernel_tree(folder, found.keys()):
            if "Module.symvers" in found:
                yield folder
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


def _source(path: Path) -> PartSource:
    source = PartSource(path, path, path if path.is_dir() else path.parent)
    if is_source_or_build(path):
        source.named.add(path)
        if (path / "Module.symvers").is_file() and not (path / BUILTIN_LIST).is_file():
            source.headers.append(path)
        elif path.name.endswith(SHARED_HEADERS):
            source.for_headers = True
        else:
            source.add_build(path)
    elif path.is_dir():
        source.for_headers = bool(FOR_HEADERS.match(path.name))
        for found in _search(path):
            source.add_found(found)
    elif path.is_file():
        source.add_file(path)
    elif path.exists():
        raise UsageError(f"{path} is neither a file nor a folder")
    else:
        raise UsageError(f"{path}{f', a link to {path.readlink()},' if path.is_symlink() else ''} does not exist")
    return source


def _unpacked(packages: Sequence[tuple[Path, Path]]) -> list[PartSource]:
    """Each package comes with the argument that led to it."""
    tree = unpack_together([package for package, _ in packages])
    sources = [PartSource(*pair, tree.root.parent, unpacked=True) for pair in packages]
    for name, number in tree.owners.items():
        sources[number].for_headers |= bool(FOR_HEADERS.search(name))
        sources[number].by_product |= bool(BY_PRODUCTS.match(name))
    for found in _search(tree.root, confined=True):
        sources[tree.owner(found / "Module.symvers" if found.is_dir() else found)].add_found(found)
    for number, source in enumerate(sources):
        for found in _search(tree.covered(number)) if tree.covered(number).is_dir() else ():
            source.add_found(found)
    return sources


def gather(paths: Sequence[Path]) -> Parts:
    given = Parts([_source(path) for path in dict.fromkeys(paths)])
    # Packages that lie in a folder beside other parts count only if the kernel is nowhere else.
    packages = [
        (package, source.argument)
        for source in given.sources
        if not given.bootable or not (source.images or source.ukis or source.modules or source.headers)
        for package in source.packages
    ]
    return Parts([*given.sources, *(_unpacked(packages) if packages else ())])


def filed_under(path: Path) -> str | None:
    """The release that a path says it is for, as /lib/modules/RELEASE and /boot/config-RELEASE do."""
    found = re.findall(r"/modules/(\d+\.\d[^/]*)(?=/)|/config-(\d[^/]*)$", str(path))
    return "".join(found[-1]) if found else None


def of_release(paths: Sequence[Path], release: str) -> list[Path]:
    """An installed system has several kernels side by side."""
    return [path for path in paths if filed_under(path) in (None, release)]
